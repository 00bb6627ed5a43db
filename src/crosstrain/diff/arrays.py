"""Compare arrays whose layouts may differ."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
UNRELATED = 0.9
"""Above this relative error, two arrays say nothing about each other's layout."""
CLEARLY_BETTER = 0.7
MASKED = -5e3
_MOST_AXES = 5


def norm(x: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(np.asarray(x, np.float64).ravel()))


def relative_error(ours: np.ndarray, theirs: np.ndarray, least_scale: float = 0.0) -> float:
    """Infinities must coincide, and are then left out."""
    if ours.shape != theirs.shape:
        return math.inf
    with np.errstate(all="ignore"):
        distance = norm(np.subtract(ours, theirs, dtype=np.float64))
    if math.isnan(distance):
        finite = np.isfinite(theirs)
        if finite.all() or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        return relative_error(ours[finite], theirs[finite], least_scale)
    if not distance or math.isinf(distance):
        return distance
    return distance / (max(norm(theirs), least_scale) or distance)


def unmasked(x: np.ndarray) -> np.ndarray:
    """Give masked scores one small value, since −1e9 would drown the others."""
    is_masked = x.dtype.kind == "f" and x.size and not x.min() > MASKED
    return np.where(x <= MASKED, -1.0, x) if is_masked else x


def moments(x: np.ndarray) -> tuple[float, ...]:
    """Sums that no rearrangement changes."""
    flat = np.asarray(unmasked(x), np.float64).ravel()
    if not math.isfinite(length := norm(flat)):
        flat = np.nan_to_num(flat.clip(-1e100, 1e100))
        length = norm(flat)
    return length, float(flat.sum()) / math.sqrt(flat.size or 1)


def moments_agree(ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> bool:
    return all(abs(a - b) <= tolerance * theirs[0] for a, b in zip(ours, theirs, strict=True))


def by_units(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Join these axes into one last axis: the channels or features."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)


class Layout(NamedTuple):
    """Turns an array of A into the form that B has: a reshape, a transposition and a reshape."""

    split: Shape
    axes: tuple[int, ...]
    shape: Shape

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.split).transpose(self.axes).reshape(self.shape)


def layouts(theirs: Shape, ours: Shape) -> Iterator[Layout]:
    """List the ways to give one shape the other, with the likeliest first."""
    if math.prod(theirs) != math.prod(ours):
        return
    a, b = (tuple(n for n in shape if n != 1) for shape in (theirs, ours))
    if sorted(a) == sorted(b):
        yield from (Layout(a, e, ours) for e in _orders(len(a)) if tuple(a[n] for n in e) == b)
    elif len(a) >= len(b):
        yield from (Layout(a, axes, ours) for axes in _orders(len(a)))
    else:
        for axes in _orders(len(b)):
            yield Layout(tuple(b[n] for n in axes), tuple(map(int, np.argsort(axes))), ours)


def best_layout(theirs: np.ndarray, ours: np.ndarray) -> tuple[Layout | None, float]:
    """A likelier layout yields only to one that is clearly better."""
    best, least, theirs, ours = None, math.inf, unmasked(theirs), unmasked(ours)
    for layout in layouts(theirs.shape, ours.shape):
        error = relative_error(ours, layout(theirs))
        if not best or error < min(CLEARLY_BETTER * least, UNRELATED):
            best, least = layout, error
        if least < 1e-6:
            break
    return best, least


def channel_moves(rank: int) -> list[tuple[int, ...]]:
    """List the axes of a batch as it is, with its channels moved last, and with them first."""
    same = tuple(range(rank))
    return [same, (0, *same[2:], 1), (0, rank - 1, *same[1:-1])] if rank > 2 else [same]


def _orders(rank: int) -> list[tuple[int, ...]]:
    others = itertools.permutations(range(rank)) if rank <= _MOST_AXES else ()
    return list(dict.fromkeys([*channel_moves(rank), *others]))


def same_values(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    """Say whether two arrays hold the same numbers, in any order."""
    if ours.size != theirs.size:
        return False
    ours, theirs = unmasked(ours), unmasked(theirs)
    # Any two large samples of one distribution are close once they are sorted.
    if tolerance > 1e-4:
        return best_layout(theirs, ours)[1] <= tolerance
    return relative_error(np.sort(ours, None), np.sort(theirs, None)) <= tolerance


def unit_order(theirs: np.ndarray, ours: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Find the unit of A that each of B's is. The last axis is that of the units."""
    count = ours.shape[-1]
    if theirs.size != ours.size or theirs.shape[-1] != count:
        return None
    a, b = (np.sort(x.reshape(-1, count).astype(np.float64), 0) for x in (theirs, ours))
    rows = np.unique(np.linspace(0, len(a) - 1, 16).astype(int))
    a, b = (np.vstack([x[rows], x.mean(0), np.abs(x).mean(0)]).T for x in (a, b))
    # Dead units are all alike, so a regular order, as of a flatten, is tried before any other.
    for order in itertools.chain(_regular_orders(count), [_nearest_order(a, b, tolerance)]):
        if relative_error(b, a[order]) <= tolerance:
            return order
    return None


def _regular_orders(count: int) -> Iterator[np.ndarray]:
    units = np.arange(count)
    yield units
    divisors = [n for n in range(2, count // 2 + 1) if count % n == 0]
    yield from (units.reshape(n, -1).T.ravel() for n in divisors)
    for first, second in itertools.product(divisors[:32], repeat=2):
        if count % (first * second) == 0 and count > first * second:
            for axes in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
                yield units.reshape(first, second, -1).transpose(axes).ravel()


def _nearest_order(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    """Pair units by rank. One that ties with others continues the run of its neighbour."""
    mix = np.cos(np.arange(a.shape[1]) + 1.0)
    keys, own = a @ mix, b @ mix
    order, ranked = np.empty(len(a), int), np.argsort(keys, kind="stable")
    order[np.argsort(own, kind="stable")] = ranked
    margin = tolerance * np.abs(keys).mean()
    close = np.diff(keys[ranked]) <= margin
    tied = set(ranked[np.r_[close, False] | np.r_[False, close]].tolist())
    order[np.isin(order, list(tied))] = -1
    for units, step in ((range(1, len(a)), 1), (range(len(a) - 2, -1, -1), -1)):
        for unit in units:
            after = order[unit - step] + step
            if (
                order[unit] < 0 <= order[unit - step]
                and after in tied
                and abs(keys[after] - own[unit]) <= margin
            ):
                order[unit] = after
                tied.remove(after)
    order[order < 0] = sorted(tied)
    return order
