"""How much of a difference rounding can explain.

A pass is repeated with noise of a few roundings added at every step, once with each sign. How far
that moves a quantity is its tolerance. Neither side's own error enters, so a fault cannot widen it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    unit: float
    """The relative size of one rounding."""
    jitter: float
    """The relative size of the noise, which is also the least tolerance."""
    cap: float
    """No error above this is rounding."""
    gradient_cap: float
    least_gradient: float
    """A gradient whose true value is zero is all rounding, so this share of the largest counts."""

    def tolerance(self, noise: float, is_gradient: bool = False) -> float:
        return min(max(noise, self.jitter), self.gradient_cap if is_gradient else self.cap)


# Even in float64 the frameworks keep some constants, such as an epsilon, in float32.
_PRECISIONS = {
    "float64": Precision(2**-53, 2e-7, 1e-3, 1e-2, 1e-5),
    "float32": Precision(2**-24, 2e-6, 2e-2, 0.2, 1e-3),
    "float16": Precision(2**-11, 2e-3, 0.1, 0.5, 3e-2),
    "bfloat16": Precision(2**-8, 1.6e-2, 0.25, 0.7, 0.1),
}
TABLE_JITTER = 1e-5
"""A table such as a sinusoid is computed in float32, from arguments in the hundreds."""
_SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], 65_537)


def precision_of(*dtypes: str) -> Precision:
    return max(_PRECISIONS[each.removeprefix("mixed_")] for each in dtypes)


def jitter(shape: tuple[int, ...], size: float, seed: int) -> np.ndarray:
    return 1 + size * np.resize(np.roll(_SIGNS, seed * 7919), shape)


def noise(
    errors: Mapping[str, float], up: Mapping[str, float], down: Mapping[str, float]
) -> dict[str, float]:
    """With both signs, the term that joins the noise to the error itself cancels."""
    found = {}
    for key in errors.keys() & up.keys() & down.keys():
        excess = (up[key] ** 2 + down[key] ** 2) / 2 - errors[key] ** 2
        found[key] = math.sqrt(excess) if 0 < excess < math.inf else 0.0
    return found
