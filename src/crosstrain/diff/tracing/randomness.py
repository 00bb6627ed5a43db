"""Stand-ins for random draws, on which two frameworks agree with no shared generator.

Every draw takes one quantile. A dropout multiplies by its mean and by a factor that depends on its
rate and on the size of its mask, so that a dropout which differs, or lies elsewhere, changes the
values.
"""

import math
from collections.abc import Callable

import numpy as np

QUANTILE = 0.8
LOWEST, HIGHEST = 1e-9, 1 - 1e-9


def dropout_factor(rate: float, draws: int) -> float:
    return 1 + rate * (0.25 + 1 / math.log2(2 + draws))


def threshold(redraw: Callable[[float], np.ndarray]) -> float | None:
    """Find the quantile at which a two-valued mask flips. None if it is not such a mask."""
    low, high = LOWEST, HIGHEST
    below, above = redraw(low), redraw(high)
    if np.array_equal(below, above):
        return None
    for _ in range(40):
        value = redraw(middle := (low + high) / 2)
        if np.array_equal(value, below):
            low = middle
        elif np.array_equal(value, above):
            high = middle
        else:
            return None
    return round(high, 7)
