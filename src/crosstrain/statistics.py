"""Student's t intervals, and Holm's correction. docs/statistics.md gives the reasons."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# scipy.stats takes several times as long to import, and calls these same functions.
from scipy.special import stdtr, stdtrit

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    value: float
    n: int
    interval: tuple[float, float] | None = None
    """At 95%. None for one seed."""
    p: float | None = None
    """Two-sided, against a difference of zero or a ratio of one."""

    def within(self, low: float, high: float) -> "Estimate":
        """Cut off the part of the interval where the true value cannot lie."""
        if self.interval is None:
            return self
        return replace(self, interval=(max(self.interval[0], low), min(self.interval[1], high)))


def mean(
    values: Sequence[float], resolution: float = 0.0, strictness: float = 1, bias: float = 0.0
) -> Estimate:
    """`resolution` is the smallest step that a value can take, such as one test image.

    The interval is made to miss, and the test to err, `strictness` times less often. Both
    allow for an error of up to `bias` that all the values share.
    """
    n = len(values)
    centre = math.fsum(values) / n
    if n < 2:
        return Estimate(centre, n)
    return _student(centre, _standard_error(values, resolution), n - 1, n, strictness, bias)


def positive_mean(values: Sequence[float]) -> Estimate:
    """A time or a speed varies by a factor, so its interval comes from the logarithms."""
    if min(values) <= 0:
        return mean(values).within(0, math.inf)
    centre, logs = mean(values).value, mean([math.log(value) for value in values])
    return replace(mapped(logs, lambda log: centre * math.exp(log - logs.value)), p=None)


def difference(
    first: Mapping[int, float],
    second: Mapping[int, float],
    resolution: float = 0.0,
    bias: float = 0.0,
) -> Estimate | None:
    """First minus second, paired by seed. Welch's method when there are too few pairs."""
    shared = sorted(first.keys() & second.keys())
    if len(shared) < 2 <= min(len(first), len(second)):
        return unpaired(list(first.values()), list(second.values()), resolution, bias=bias)
    if shared:
        return mean([first[seed] - second[seed] for seed in shared], resolution, bias=bias)
    if first and second:
        return Estimate(mean(list(first.values())).value - mean(list(second.values())).value, 1)
    return None


def mapped(estimate: Estimate, monotonic: Callable[[float], float]) -> Estimate:
    """The same estimate on another scale, such as a ratio from its logarithm."""
    interval = None
    if estimate.interval:
        low, high = sorted(map(monotonic, estimate.interval))
        interval = (low, high)
    return replace(estimate, value=monotonic(estimate.value), interval=interval)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values: calling those under ALPHA errs at all in at most ALPHA of studies."""
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[position]))
        adjusted[position] = highest
    return adjusted


def half_widths(seeds_by_points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return half the interval's width at each point of a curve, given two seeds or more."""
    n = len(seeds_by_points)
    widths = _critical(n - 1) * seeds_by_points.std(axis=0, ddof=1) / math.sqrt(n)
    return np.asarray(widths, dtype=np.float64)


def _standard_error(values: Sequence[float], resolution: float) -> float:
    n = len(values)
    centre = math.fsum(values) / n
    error = math.hypot(*(value - centre for value in values)) / math.sqrt(n * (n - 1))
    # Counts tie by chance, and a tie is no proof that there is no noise. The floor is the error
    # had one seed been off by one step, so it changes nothing unless all the values are equal.
    return max(error, resolution / n)


def unpaired(
    first: Sequence[float],
    second: Sequence[float],
    resolution: float = 0.0,
    strictness: float = 1,
    bias: float = 0.0,
) -> Estimate:
    """First minus second, by Welch's method. Each side needs two values."""
    a, b = (_standard_error(values, resolution) ** 2 for values in (first, second))
    spread = a**2 / (len(first) - 1) + b**2 / (len(second) - 1)
    freedom = (a + b) ** 2 / spread if spread else len(first) + len(second) - 2
    centre = mean(first).value - mean(second).value
    n = min(len(first), len(second))
    return _student(centre, math.sqrt(a + b), freedom, n, strictness, bias)


def _student(
    centre: float, error: float, freedom: float, n: int, strictness: float, bias: float
) -> Estimate:
    half, beyond = _critical(freedom, strictness) * error + bias, max(0.0, abs(centre) - bias)
    p = 2 * float(stdtr(freedom, -beyond / error)) if error else float(beyond == 0)
    return Estimate(centre, n, (centre - half, centre + half), min(1.0, p * strictness))


def _critical(freedom: float, strictness: float = 1) -> float:
    return float(stdtrit(freedom, 1 - ALPHA / strictness / 2))
