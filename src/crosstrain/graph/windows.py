"""Convolutions, pools, padding and resizing. A `layout` is NCHW or NHWC, whatever the rank."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import unwrap
from typing import Any, Literal

import numpy as np

from crosstrain.graph.functions import along, matmul
from crosstrain.graph.high_level import operation, product
from crosstrain.graph.operations import Pads, Pair, Shape, Type, in_rank, order_of, spatial_axes
from crosstrain.graph.symbols import Symbol, Unsupported, Writer, idiom

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""NumPy's names for PyTorch's and Paddle's."""


def pair(values: Any) -> Pair:
    first, second = np.resize(values, 2).tolist()
    return first, second


def for_each_axis(values: Any, rank: int) -> tuple[int, ...]:
    """Give a number for each spatial axis of a tensor of this rank."""
    return tuple(np.resize(values, rank - 2).tolist())


def both_sides(padding: Any, rank: int = 4) -> Pads:
    return tuple(width for width in for_each_axis(padding, rank) for _ in range(2))


@idiom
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
    if x.ndim == 3:
        return conv1d(t, x, kernel, bias, layouts, pair(strides)[0], pads[-2:], pair(dilations)[0])
    layout, kernel_layout = _layouts_of(t, x, *layouts)
    if t.follows_batch(kernel, kernel_layout.index("O")):
        own, (step, gaps) = (
            in_rank("NCHW", x.ndim),
            (for_each_axis(e, x.ndim) for e in (strides, dilations)),
        )
        x = t.transpose(x, order_of(layout, own))
        kernel = t.transpose(kernel, order_of(kernel_layout, in_rank("OIHW", x.ndim)))
        y = _by_patches(t, patches(t, x, kernel.shape[2:], step, tuple(pads), gaps), kernel)
        return t.transpose(y if bias is None else y + along(t, bias, y, 1), order_of(own, layout))
    return t.apply(
        f"conv{x.ndim - 2}d",
        *(each for each in (x, kernel, bias) if each is not None),
        strides=for_each_axis(strides, x.ndim),
        pads=tuple(map(int, pads)),
        dilations=for_each_axis(dilations, x.ndim),
        groups=x.shape[layout.index("C")] // kernel.shape[kernel_layout.index("I")],
        layout=layout,
        kernel_layout=kernel_layout,
    )


def _by_patches(t: Writer, seen: Symbol, kernel: Symbol) -> Symbol:
    """Convolve with a kernel for each example, as StyleGAN does through `groups`."""
    (count, channels, *area, _), depth = seen.shape, math.prod(kernel.shape[1:])
    groups = channels // kernel.shape[1]
    columns = t.reshape(t.move(seen, -1, 2), (count, groups, depth, -1))
    y = matmul(t, t.reshape(kernel, (1, groups, -1, depth)), columns)
    return t.reshape(y, (count, -1, *area))


def _layouts_of(t: Writer, x: Any, *layouts: str) -> list[str]:
    if x.ndim not in (4, 5):
        raise Unsupported("it is over more than three axes")
    own = [in_rank(each, x.ndim) for each in layouts]
    for axis in spatial_axes(own[0]):
        t.own_axis(x, axis)
    return own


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


@idiom
def conv_transposed(
    t: Writer,
    x: Any,
    kernel: Any,
    layout: str,
    strides: Any,
    before: Sequence[int],
    area: Sequence[int],
    dilations: Any,
    groups: int = 1,
) -> Symbol:
    """`kernel` is I×O×H×W. `before` is what is cut from the start of each axis, to leave `area`."""
    if x.ndim == 3:
        down = layout.index("H")
        window = (1, pair(strides)[0]), (0, *before), (1, *area), (1, pair(dilations)[0])
        x, kernel = t.unsqueeze(x, down), t.unsqueeze(kernel, 2)
        return t.select(conv_transposed(t, x, kernel, layout, *window, groups), down, 0)
    layout, kernel_layout = _layouts_of(t, x, layout, "OIHW")
    strides, dilations = (for_each_axis(each, x.ndim) for each in (strides, dilations))
    pads = []
    for side, axis in enumerate(spatial_axes(layout)):
        span = (kernel.shape[2 + side] - 1) * dilations[side] + 1
        whole = (x.shape[axis] - 1) * strides[side] + span
        pads += [int(before[side]), int(whole - before[side] - area[side])]
    options = strides, tuple(pads), dilations, groups
    # An attribute cannot follow the batch's size.
    form = conv_transpose if groups % t.batch else unwrap(conv_transpose)
    return form(t, t.lift(x), t.lift(kernel), *options, layout, kernel_layout)


def _transposed_flops(x: Type, kernel: Type, kernel_layout: str, **_: Any) -> int:
    """Each value of the input meets the kernel once, whatever the stride."""
    depth = math.prod(kernel.shape) // kernel.shape[kernel_layout.index("O")]
    return 2 * abs(math.prod(x.shape) * depth)


@partial(operation, is_product=True, flops=_transposed_flops)
def conv_transpose(
    t: Writer,
    x: Symbol,
    kernel: Symbol,
    strides: Shape,
    pads: Pads,
    dilations: Shape,
    groups: int,
    layout: str,
    kernel_layout: str,
) -> Symbol:
    """The input's gradient of the convolution with these options. A negative pad adds zeros."""
    kernel = t.transpose(kernel, order_of(kernel_layout, in_rank("OIHW", x.ndim)))
    widths = [(0, 0)] * x.ndim
    for side, axis in enumerate(spatial_axes(layout)):
        spread = np.zeros(((x.shape[axis] - 1) * strides[side] + 1, x.shape[axis]))
        spread[:: strides[side]] = np.eye(x.shape[axis])
        x, kernel = mix(t, x, axis, spread), t.slice(kernel, 2 + side, slice(None, None, -1))
        reach = (kernel.shape[2 + side] - 1) * dilations[side]
        widths[axis] = reach - pads[2 * side], reach - pads[2 * side + 1]
    if groups > 1:
        by_group = t.reshape(kernel, (groups, -1, *kernel.shape[1:]))
        kernel = t.reshape(t.move(by_group, 0, 1), (by_group.shape[1], -1, *kernel.shape[2:]))
    return conv(
        t, pad(t, x, widths), kernel, None, (layout, "IOHW"), 1, both_sides(0, x.ndim), dilations
    )


@idiom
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
    if x.ndim == 3:
        down, pads = layout.index("H"), (0, 0, *pads[-2:])
        x, size, strides = t.unsqueeze(x, down), (1, pair(size)[0]), (1, pair(strides)[0])
        y = pool(
            t,
            op,
            x,
            layout,
            size,
            strides,
            pads,
            rounds_up=rounds_up,
            counts_padding=counts_padding,
        )
        return t.select(y, down, 0)
    (layout,) = _layouts_of(t, x, layout)
    size, strides = (for_each_axis(each, x.ndim) for each in (size, strides))
    widths, own = [(0, 0)] * x.ndim, []
    for side, axis in enumerate(spatial_axes(layout)):
        before, after = pads[2 * side : 2 * side + 2]
        added = (
            rounding(x.shape[axis], size[side], strides[side], before, after) if rounds_up else 0
        )
        if counts_padding:
            widths[axis], (before, after) = (before, after), (0, 0)
        own += [before, after + added]
    name = op if x.ndim == 4 else f"{op}3d"
    return t.apply(
        name, pad(t, x, widths), size=size, strides=strides, pads=tuple(own), layout=layout
    )


def rounding(length: int, span: int, stride: int, before: int, after: int) -> int:
    """Give the padding that `ceil_mode` adds, for a last window that starts before the padding."""
    room = length + before + after - span
    return -room % stride if math.ceil(room / stride) * stride < length + before else 0


def patches(
    t: Writer, x: Any, size: Shape, strides: Shape, pads: Pads, dilations: Shape, fill: float = 0.0
) -> Symbol:
    """Give each window over the last axes, in row order, as a further last axis."""
    first = x.ndim - len(size)
    x = pad(t, x, [*[(0, 0)] * first, *zip(pads[::2], pads[1::2], strict=True)], value=fill)
    taps = (np.arange(count) * gap for count, gap in zip(size, dilations, strict=True))
    sides = zip(x.shape[first:], strides, taps, strict=True)
    return at_places(t, x, [np.arange(0, n - e[-1], step)[:, None] + e for n, step, e in sides])


def bin_values(t: Writer, x: Any, sizes: Sequence[int]) -> Symbol:
    """Give an adaptive pool's bins as `patches` does. A short one repeats its last value."""
    places = []
    for length, size in zip(x.shape[-len(sizes) :], sizes, strict=True):
        starts, stops = np.array([(e.start, e.stop) for e in _bins(length, size)]).T[..., None]
        places.append(np.minimum(starts + np.arange((stops - starts).max()), stops - 1))
    return at_places(t, x, places)


def at_places(t: Writer, x: Any, places: Sequence[np.ndarray]) -> Symbol:
    """Each of the last axes has a matrix, with a row of places for each window."""
    first = x.ndim - len(places)
    for side, own in reversed(list(enumerate(places))):
        x = t.take(x, own, first + side)
    x = t.transpose(x, (*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)))
    return t.reshape(x, (*x.shape[: first + len(places)], -1))


@operation
def unfold(t: Writer, x: Symbol, size: Pair, strides: Pair, pads: Pads, dilations: Pair) -> Symbol:
    """Turn N×C×H×W into a column for each window, in the order of channel, row and column."""
    columns = t.move(patches(t, x, size, strides, pads, dilations), -1, 2)
    return t.reshape(columns, (x.shape[0], x.shape[1] * math.prod(size), -1))


@idiom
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


@idiom
def resize(t: Writer, x: Symbol, mode: str, matrices: Mapping[int, np.ndarray]) -> Symbol:
    """Each axis's matrix is what the original's own framework makes of an identity."""
    taps = [[[(n, row[n]) for n in np.flatnonzero(row)] for row in e] for e in matrices.values()]
    return interpolate(t, x, mode, list(matrices), taps)


@operation
def interpolate(t: Writer, x: Symbol, mode: str, axes: Sequence[int], taps: Any) -> Symbol:
    """`taps` has, for each axis and new place, the old places that it mixes and their weights."""
    for axis, rows in zip(axes, taps, strict=True):
        x = mix(t, x, axis, matrix_of(rows, x.shape[axis]))
    return x


def matrix_of(taps: Any, length: int) -> np.ndarray:
    matrix = np.zeros((len(taps), length))
    for row, own in zip(matrix, taps, strict=True):
        for place, weight in own:
            row[place] = weight
    return matrix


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


@idiom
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


@idiom
def tile(t: Writer, x: Any, counts: Sequence[int]) -> Symbol:
    x = t.reshape(x, (1,) * (len(counts) - x.ndim) + tuple(x.shape))
    for axis, count in enumerate(map(int, counts)):
        if x.shape[axis] == 1:
            x = t.expand(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        elif count > 1:
            x = t.concat([x] * count, axis)
    return x
