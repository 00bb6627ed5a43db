"""Trained weights, as PyTorch lays them out, for the tests of conversions."""

import numpy as np

SHAPES = {
    "conv": (4, 3, 3, 3),
    "flat": (12, 4 * 3 * 5),
    "square": (12, 12),
    "ih": (20, 6),
    "hh": (20, 5),
    "bias_ih": (20,),
    "bias_hh": (20,),
    "qkv": (15, 5),
}
_generator = np.random.default_rng(0)
W = {
    name: (_generator.standard_normal(shape) / 3).astype("float32")
    for name, shape in SHAPES.items()
}


def blocks(array, order):
    parts = np.split(array, len(order))
    return np.concatenate([parts[n] for n in order])
