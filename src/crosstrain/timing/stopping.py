"""The stopping rule. It needs no SciPy, since a pod runs it in a framework's lean image."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from crosstrain.timing.speeds import Contrast, LogSpeeds, combined

FEWEST_LAUNCHES = 5
# Stopping as soon as an interval is narrow favours those that are narrow by luck. From five
# launches on, an interval at 97.5% still covers 95% of the time at the worst level of noise.
STRICTNESS = 2


def widest(contrasts: Sequence[Contrast], speeds: Mapping[str, LogSpeeds]) -> float:
    """Give the longest arm of any ratio's interval, as a share of that ratio."""
    return max((_half_width(list(combined(c, speeds).values())) for c in contrasts), default=0.0)


def _half_width(logarithms: Sequence[float]) -> float:
    if (count := len(logarithms)) < 2:
        return math.inf
    critical = _critical(count - 1, 1 - 0.05 / STRICTNESS)
    return math.expm1(critical * statistics.stdev(logarithms) / math.sqrt(count))


@cache
def _critical(freedom: int, level: float) -> float:
    """With t = √freedom × tan(angle), Student's density is a power of the angle's cosine."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    angle = np.interp(level, density.cumsum() / density.sum(), angles[1:])
    return math.sqrt(freedom) * math.tan(angle)
