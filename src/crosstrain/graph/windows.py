"""Convolutions, pools, padding and resizing. A `layout` is NCHW or NHWC."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from crosstrain.graph.functions import matmul
from crosstrain.graph.high_level import operation, product
from crosstrain.graph.operations import Pads, Pair
from crosstrain.graph.symbols import Symbol, Unsupported, Writer

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""NumPy's names for PyTorch's and Paddle's."""


def pair(values: Any) -> Pair:
    first, second = np.resize(values, 2).tolist()
    return first, second


def both_sides(padding: Any) -> Pads:
    down, across = pair(padding)
    return down, down, across, across


def conv(
    t: Writer,
    x: Any,
    kernel: Any,
    bias: Any,
    layouts: tuple[str, str],
    strides: Any,
    pads: Sequence[int],
    dilations: Any = 1,
) -> Symbol:
    """`layouts` are the input's and the kernel's. `pads` has two lengths for each spatial axis."""
    layout, kernel_layout = layouts
    if x.ndim == 3:
        return conv1d(t, x, kernel, bias, layouts, pair(strides)[0], pads[-2:], pair(dilations)[0])
    if x.ndim != 4:
        raise Unsupported("it is over more than two axes")
    return t.apply(
        "conv2d",
        *(each for each in (x, kernel, bias) if each is not None),
        strides=pair(strides),
        pads=tuple(map(int, pads)),
        dilations=pair(dilations),
        groups=x.shape[layout.index("C")] // kernel.shape[kernel_layout.index("I")],
        layout=layout,
        kernel_layout=kernel_layout,
    )


@product
def conv1d(
    t: Writer,
    x: Any,
    kernel: Any,
    bias: Any,
    layouts: tuple[str, str],
    stride: int,
    pads: Sequence[int],
    dilation: int,
) -> Symbol:
    """Convolve an image that is one pixel high, in the `layouts` of that image."""
    down = layouts[0].index("H")
    x, kernel = t.unsqueeze(x, down), t.unsqueeze(kernel, layouts[1].index("H"))
    y = conv(t, x, kernel, bias, layouts, (1, stride), (0, 0, *pads), (1, dilation))
    return t.select(y, down, 0)


@product
def conv_transposed(
    t: Writer,
    x: Any,
    kernel: Any,
    layout: str,
    strides: Any,
    before: Pair,
    area: Pair,
    dilations: Any,
) -> Symbol:
    """`kernel` is I×O×H×W. `before` is what is cut from the top and left, to leave `area`."""
    if x.ndim != 4:
        raise Unsupported("it is not over two axes")
    widths = [(0, 0)] * 4
    for side, letter in enumerate("HW"):
        axis, stride = layout.index(letter), pair(strides)[side]
        spread = np.zeros(((x.shape[axis] - 1) * stride + 1, x.shape[axis]))
        spread[::stride] = np.eye(x.shape[axis])
        x, kernel = mix(t, x, axis, spread), t.slice(kernel, 2 + side, slice(None, None, -1))
        reach = (kernel.shape[2 + side] - 1) * pair(dilations)[side]
        widths[axis] = reach - before[side], area[side] + before[side] - x.shape[axis]
    return conv(t, pad(t, x, widths), kernel, None, (layout, "IOHW"), 1, (0, 0, 0, 0), dilations)


def pool(
    t: Writer,
    op: Literal["max_pool", "avg_pool"],
    x: Symbol,
    layout: str,
    size: Any,
    strides: Any,
    pads: Pads,
    *,
    rounds_up: bool = False,
    counts_padding: bool = False,
) -> Symbol:
    if x.ndim != 4:
        raise Unsupported("it is not over two axes")
    size, strides, sides = pair(size), pair(strides), [list(pads[:2]), list(pads[2:])]
    widths = [(0, 0)] * 4
    for side, letter in enumerate("HW"):
        axis, (before, after), stride = layout.index(letter), sides[side], strides[side]
        room = x.shape[axis] + before + after - size[side]
        # A last window is added only if it starts before the padding.
        is_added = rounds_up and math.ceil(room / stride) * stride < x.shape[axis] + before
        if counts_padding:
            widths[axis], sides[side] = (before, after), [0, 0]
        sides[side][1] += -room % stride if is_added else 0
    window = {"size": size, "strides": strides, "pads": (*sides[0], *sides[1])}
    return t.apply(op, pad(t, x, widths), **window, layout=layout)


def adaptive_pool(
    t: Writer, op: Literal["mean", "max"], x: Symbol, sizes: dict[int, int]
) -> Symbol:
    """`sizes` has the new length of each axis that it pools."""
    if set(sizes.values()) == {1} and op == "mean":
        return t.reduce(op, x, sizes, True)
    return (adaptive_avg_pool if op == "mean" else adaptive_max_pool)(t, x, list(sizes.items()))


@operation
def adaptive_avg_pool(t: Writer, x: Symbol, sizes: Sequence[Pair]) -> Symbol:
    for axis, size in sizes:
        places = np.eye(x.shape[axis])
        x = mix(t, x, axis, np.stack([places[each].mean(0) for each in _bins(len(places), size)]))
    return x


@operation
def adaptive_max_pool(t: Writer, x: Symbol, sizes: Sequence[Pair]) -> Symbol:
    for axis, size in sizes:
        with t.tagging("first_tie" if axis == sizes[-1][0] else "first_row"):
            bins = _bins(x.shape[axis], size)
            x = t.concat([t.reduce("max", t.slice(x, axis, e), [axis], True) for e in bins], axis)
    return x


def _bins(length: int, size: int) -> list[slice]:
    return [slice(n * length // size, -(-(n + 1) * length // size)) for n in range(size)]


def resize(t: Writer, x: Symbol, mode: str, matrices: Mapping[int, np.ndarray]) -> Symbol:
    """Each axis's matrix is what the original's own framework makes of an identity."""
    taps = [[[(n, row[n]) for n in np.flatnonzero(row)] for row in e] for e in matrices.values()]
    return interpolate(t, x, mode, list(matrices), taps)


@operation
def interpolate(t: Writer, x: Symbol, mode: str, axes: Sequence[int], taps: Any) -> Symbol:
    """`taps` has, for each axis and new place, the old places that it mixes and their weights."""
    for axis, rows in zip(axes, taps, strict=True):
        matrix = np.zeros((len(rows), x.shape[axis]))
        for row, own in zip(matrix, rows, strict=True):
            for place, weight in own:
                row[place] = weight
        x = mix(t, x, axis, matrix)
    return x


@operation
def pixel_shuffle(t: Writer, x: Symbol, factor: int) -> Symbol:
    height, width = (length * factor for length in x.shape[2:])
    blocks = t.reshape(x, (x.shape[0], -1, factor, factor, *x.shape[2:]))
    return t.reshape(t.transpose(blocks, (0, 1, 4, 2, 5, 3)), (x.shape[0], -1, height, width))


@operation
def pixel_unshuffle(t: Writer, x: Symbol, factor: int) -> Symbol:
    height, width = (length // factor for length in x.shape[2:])
    blocks = t.reshape(x, (*x.shape[:2], height, factor, width, factor))
    return t.reshape(t.transpose(blocks, (0, 1, 3, 5, 2, 4)), (x.shape[0], -1, height, width))


def mix(t: Writer, x: Any, axis: int, matrix: np.ndarray) -> Symbol:
    """Each row of the matrix makes one place of the axis from the old ones, as a resize does."""
    axis, sources = t.own_axis(x, axis), matrix.argmax(1)
    if np.array_equal(matrix, np.eye(x.shape[axis])):
        return t.lift(x)
    if np.array_equal(matrix, np.eye(x.shape[axis])[sources]):
        return t.take(x, sources, axis)
    # In the original this is no product, so autocast does not narrow it.
    with t.tagging("float32"):
        return t.move(matmul(t, t.move(x, axis, -1), matrix, transpose_b=True), -1, axis)


def pad(
    t: Writer, x: Any, widths: Sequence[Sequence[int]], mode: Any = "constant", value: Any = 0
) -> Symbol:
    """`mode` is one of `numpy.pad`'s, and a negative width crops."""
    for axis, (before, after) in enumerate(widths):
        x = t.slice(x, axis, slice(max(0, -before), x.shape[axis] + min(0, after)))
    widths = tuple((max(0, int(before)), max(0, int(after))) for before, after in widths)
    axes = [t.own_axis(x, axis) for axis, both in enumerate(widths) if any(both)]
    if axes and mode == "constant":
        return t.apply("pad", x, widths=widths, value=float(value or 0))
    return pad_from_inside(t, x, widths, mode) if axes else t.lift(x)


@operation
def pad_from_inside(t: Writer, x: Any, widths: Sequence[Any], mode: Any) -> Symbol:
    for axis in (axis for axis, both in enumerate(widths) if any(both)):
        x = t.take(x, np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)
    return x


@operation
def flip(t: Writer, x: Symbol, axes: Any) -> Symbol:
    for axis in np.ravel(axes):
        x = t.slice(x, axis, slice(None, None, -1))
    return x


@operation
def roll(t: Writer, x: Symbol, shifts: Any, axes: Any) -> Symbol:
    for shift, axis in zip(np.ravel(shifts), np.ravel(axes), strict=True):
        if cut := -shift % x.shape[axis]:
            x = t.concat(t.split(x, axis, (cut, x.shape[axis] - cut))[::-1], axis)
    return x


def tile(t: Writer, x: Any, counts: Sequence[int]) -> Symbol:
    x = t.reshape(x, (1,) * (len(counts) - x.ndim) + tuple(x.shape))
    for axis, count in enumerate(map(int, counts)):
        if x.shape[axis] == 1:
            x = t.expand(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        elif count > 1:
            x = t.concat([x] * count, axis)
    return x
