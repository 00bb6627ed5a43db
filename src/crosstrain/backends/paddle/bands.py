"""The patches of a map in slabs, a band at a time, so that each stays in the cache."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.paddle.quick import Picker, pieces, rows, shaped
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.windows import NOWHERE, Window

_PATCH_VALUES = 2**19


class Bands:
    """For each place of another map, `table` lists the places of this one that make its patch."""

    def __init__(self, table: np.ndarray, shape: Shape, other: Shape, examples: int) -> None:
        self._shape = [shape[0] * shape[1] * examples, shape[2]]
        self._width = table.shape[1] * shape[2]
        bands = np.array_split(table, _band_count(table, shape, other, examples))
        self._heights = [len(band) * examples for band in bands]
        self._reads = [_read(band, examples) for band in bands]

    def cut(self, other: Value) -> list[Value]:
        """Give each band's rows of the other map."""
        return pieces(other, 0, self._heights)

    def patches(self, x: Value) -> Iterator[Value]:
        for start, length, picker in self._reads:
            yield shaped(picker.pick(rows(x, start, length)), -1, self._width)

    def spread(self, patches: Iterable[Value]) -> Value:
        """Add each band's patches to the places that they stand for."""
        total = None
        for (start, length, picker), each in zip(self._reads, patches, strict=True):
            total = _C_ops.full(self._shape, 0, each.dtype, each.place) if total is None else total
            _C_ops.add_(rows(total, start, length), picker.add_back(each))
        return total


@lru_cache(maxsize=512)
def of_inputs(window: Window, examples: int) -> Bands:
    return Bands(window.sources(), window.in_shape, window.out_shape, examples)


@lru_cache(maxsize=512)
def of_outputs(window: Window, examples: int) -> Bands:
    return Bands(window.readers(), window.out_shape, window.in_shape, examples)


@lru_cache(maxsize=512)
def of_planes(window: Window, examples: int) -> list[Picker]:
    count = _band_count(window.sources(), window.in_shape, window.out_shape, examples)
    bands = np.array_split(window.plane_sources(), count, 2)
    return [Picker(band, math.prod(window.in_shape)) for band in bands]


def _band_count(table: np.ndarray, shape: Shape, other: Shape, examples: int) -> int:
    count = -(-table.size * examples * shape[2] // _PATCH_VALUES)
    # A band also reads the whole kernel, so it should be no smaller than that.
    return max(1, min(count, len(table), len(table) * examples // max(256, 2 * other[2])))


def _read(band: np.ndarray, examples: int) -> tuple[int, int, Picker]:
    """Give the first row that a band reads, how many it reads, and how."""
    inside = band[band != NOWHERE]
    first, last = (int(inside.min()), int(inside.max())) if inside.size else (0, 0)
    index = (band[:, None] - first) * examples + np.arange(examples)[:, None]
    length = (last + 1 - first) * examples
    index = np.where(band[:, None] == NOWHERE, NOWHERE, index)
    return first * examples, length, Picker(index, length)
