"""What the models in `edges_*.py` share. Each of their forms gets POINTS, plus a shift of its own.

The shifts are zero, so their gradients are those of the forms at these very points.
"""

import numpy as np

POINTS = np.array([-3, -2, 0, 0, 1, 3, 3, 2], np.float32)
LEAST = float(np.finfo(np.float32).min)
LARGE = 2**24 + 1
"""It is the first integer that float32 cannot hold."""
EXPONENTS = np.array([2, 3, 0, 2, 0.5, -1, 1, 0], np.float32)


def write(results, gradients):
    """Store the original's own outputs and gradients, by each form's name."""
    named = {f"value {name}": np.asarray(each) for name, each in results.items()}
    np.savez("original.npz", **named, **{f"gradient {n}": g for n, g in gradients.items()})
