"""Read an image between its pixels, at places that are themselves computed."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing
from crosstrain.graph.high_level import operation
from crosstrain.graph.symbols import Symbol, Writer

_CUBIC = -0.75


@operation
def grid_sample(
    t: Writer, x: Symbol, grid: Symbol, mode: str, padding: str, align_corners: bool
) -> Symbol:
    """As PyTorch's and Paddle's: channels come first, and the grid's last axis is (x, y, z)."""
    taps = []
    for place, length in zip(t.unbind(grid, -1)[::-1], x.shape[2:], strict=True):
        place = (place + 1) * ((length - align_corners) / 2) - (0.0 if align_corners else 0.5)
        edges = (0.0, length - 1.0) if align_corners else (-0.5, length - 0.5)
        if mode == "bicubic":
            own = [(_inside(t, e, length, padding, edges), w) for e, w in taps_of(t, place, mode)]
        else:
            own = taps_of(t, _inside(t, place, length, padding, edges), mode)
        taps.append(own)
    return t.move(sampled(t, t.move(x, 1, -1), taps), -1, 1)


def taps_of(t: Writer, place: Symbol, mode: str) -> list[tuple[Symbol, Any]]:
    """List the whole places along one axis that a place is read from, with their weights."""
    if mode == "nearest":
        return [(functions.rounded(t, t.apply("stop_gradient", place)), 1.0)]
    low = functions.floor(t, place)
    part = place - low
    if mode != "bicubic":
        return [(low, 1 - part), (low + 1, part)]
    near = [((d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1) for d in (part, 1 - part)]
    far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (part + 1, 2 - part)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def sampled(
    t: Writer, x: Symbol, taps: Sequence[Sequence[tuple[Symbol, Any]]], fill: float = 0.0
) -> Symbol:
    """`x` has its channels last, and `taps` a list for each axis between. Outside it is `fill`."""
    examples = np.arange(x.shape[0]).reshape(-1, *[1] * (taps[0][0][0].ndim - 1))
    terms = []
    for corner in itertools.product(*taps):
        pairs = list(zip((place for place, _ in corner), x.shape[1:-1], strict=True))
        is_inside = [(place >= 0) * (place <= length - 1) for place, length in pairs]
        places = [t.where(own, e, 0.0) for own, (e, _) in zip(is_inside, pairs, strict=True)]
        with t.tagging("inside"):
            pixels = indexing.read(t, x, dict(enumerate([examples, *places])))
        pixels = t.where(
            t.unsqueeze(math.prod(is_inside[1:], start=is_inside[0]), -1), pixels, fill
        )
        weight = math.prod((own for _, own in corner[1:]), start=corner[0][1])
        terms.append(pixels * t.unsqueeze(weight, -1) if isinstance(weight, Symbol) else pixels)
    return sum(terms[1:], terms[0])


def _inside(
    t: Writer, place: Symbol, length: int, padding: str, edges: tuple[float, ...]
) -> Symbol:
    if padding == "zeros":
        return place
    if padding == "reflection" and (span := edges[1] - edges[0]):
        turn = (place - edges[0]) % (2 * span)
        place = t.where(turn < span, turn, 2 * span - turn) + edges[0]
    return t.where(place <= 0, 0.0, t.where(place >= length - 1, length - 1.0, place))
