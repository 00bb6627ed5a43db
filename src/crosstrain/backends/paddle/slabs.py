"""Convolutions of a map in slabs, whose gradients gather again what would be large to keep.

A window here is the turned one, since its places go by columns.
"""

import math
from functools import lru_cache, reduce

import numpy as np
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward
from crosstrain.backends.paddle.quick import Picker, affine, channel_sums, product, rows, shaped
from crosstrain.graph.rewrites.windows import NOWHERE, Window

_PATCH_VALUES = 2**19


def by_patches(window: Window, x: Value, kernel: Value) -> tuple[list[Value], Backward]:
    passes_back, learns, shapes = not x.stop_gradient, not kernel.stop_gradient, kernel.shape
    shape, filters = x.shape, window.out_shape[2]
    x, matrix = shaped(x, -1, shape[3]), shaped(kernel, -1, filters)
    # With few channels a pixel is too short to gather, so the rows then run over the examples.
    is_thin, width = shape[3] < 8 <= shape[2] and not passes_back, matrix.shape[0]
    x = _C_ops.transpose(x, [1, 0]) if is_thin else x
    bands = (_plane_bands if is_thin else _bands)(window, shape[2])

    def patches(start: int, length: int, picker: Picker) -> Value:
        picked = picker.pick(rows(x, start, length))
        return shaped(picked, width, -1) if is_thin else shaped(picked, -1, width)

    results = [product(patches(*band), matrix, is_thin) for band in bands]
    heights = [result.shape[0] for result in results]

    def backward(dy: Value) -> list[Value]:
        dx = _C_ops.full_like(x, 0, x.dtype, x.place) if passes_back else None
        dy, dw, done = shaped(dy, -1, filters), None, 0
        for (start, length, picker), height in zip(bands, heights, strict=True):
            piece, done = rows(dy, done, height), done + height
            if learns:
                more = product(patches(start, length, picker), piece, not is_thin)
                dw = more if dw is None else _C_ops.add_(dw, more)
            if passes_back:
                spread = picker.add_back(product(piece, matrix, turn_b=True))
                _C_ops.add_(rows(dx, start, length), spread)
        dx = shaped(dx, *shape) if passes_back else None
        return [dx, shaped(dw, *shapes) if learns else None]

    y = _C_ops.concat(results, 0) if len(results) > 1 else results[0]
    return [_as_map(y, window)], backward


def _band_count(window: Window, examples: int) -> int:
    """So many that each band's patches stay in the cache."""
    places = window.out_shape[0] * window.out_shape[1]
    count = -(-places * window.size**2 * examples * window.in_shape[2] // _PATCH_VALUES)
    # A band also reads the whole kernel, so it should be no smaller than that.
    return max(1, min(count, places, places * examples // max(256, 2 * window.out_shape[2])))


@lru_cache(maxsize=512)
def _plane_bands(window: Window, examples: int) -> list[tuple[int, int, Picker]]:
    bands = np.array_split(window.plane_sources(), _band_count(window, examples), 2)
    return [(0, window.in_shape[2], Picker(band, math.prod(window.in_shape))) for band in bands]


@lru_cache(maxsize=512)
def _bands(window: Window, examples: int) -> list[tuple[int, int, Picker]]:
    """List the input rows that each band reads, and how."""
    bands = []
    for band in np.array_split(window.sources(), _band_count(window, examples)):
        inside = band[band != NOWHERE]
        first, last = (int(inside.min()), int(inside.max())) if inside.size else (0, 0)
        index = (band[:, None] - first) * examples + np.arange(examples)[:, None]
        index = np.where(band[:, None] == NOWHERE, NOWHERE, index)
        length = (last + 1 - first) * examples
        bands.append((first * examples, length, Picker(index, length)))
    return bands


def by_shifts(window: Window, x: Value, kernel: Value) -> tuple[list[Value], Backward]:
    """Each tap scales the places that it sees, channel by channel."""
    passes_back, learns = not x.stop_gradient, not kernel.stop_gradient
    (_, _, examples, channels), (aheads, backs) = x.shape, _shifts(window)
    scales = _C_ops.unbind(shaped(kernel, -1, channels), 0)

    def shifted(picker: Picker, values: Value) -> Value:
        return shaped(picker.pick(values), -1, examples, channels)

    def scaled_sum(pickers: list[Picker], values: Value) -> Value:
        pairs = zip(pickers, scales, strict=True)
        terms = (affine(shifted(each, values), k, None, 2, reuse=True) for each, k in pairs)
        return reduce(_C_ops.add_, terms)

    def backward(dy: Value) -> list[Value]:
        dy, dx, dw = shaped(dy, -1, examples, channels), None, None
        if passes_back:
            dx = shaped(scaled_sum(backs, dy), *x.shape)
        if learns:
            sums = [channel_sums(_C_ops.multiply_(shifted(each, x), dy), 2) for each in aheads]
            dw = shaped(_C_ops.concat(sums, 0), *kernel.shape)
        return [dx, dw]

    return [_as_map(scaled_sum(aheads, x), window)], backward


@lru_cache(maxsize=512)
def _shifts(window: Window) -> tuple[list[Picker], list[Picker]]:
    """For each tap, pick what each output sees, and the output that sees each input."""
    places, aheads, backs = window.in_shape[0] * window.in_shape[1], [], []
    for sources in window.sources().T:
        readers = np.full(places, NOWHERE)
        readers[sources[sources != NOWHERE]] = np.flatnonzero(sources != NOWHERE)
        aheads.append(Picker(sources, places))
        backs.append(Picker(readers, len(sources)))
    return aheads, backs


def _as_map(y: Value, window: Window) -> Value:
    width, height, filters = window.out_shape
    return shaped(y, height, width, -1, filters)
