"""Convolutions, pools, padding and resizing. A `layout` is NCHW or NHWC."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from crosstrain.graph.operations import Pads, Pair
from crosstrain.importers.functions import matmul
from crosstrain.importers.tracer import Symbol, Tracer, Unsupported

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""It holds NumPy's names for PyTorch's and Paddle's."""


def pair(values: Any) -> Pair:
    first, second = np.resize(values, 2).tolist()
    return first, second


def both_sides(padding: Any) -> Pads:
    down, across = pair(padding)
    return down, down, across, across


def conv(
    t: Tracer,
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
        # It is a convolution of an image that is one pixel high.
        down = layout.index("H")
        x, kernel = t.unsqueeze(x, down), t.unsqueeze(kernel, kernel_layout.index("H"))
        window = (1, pair(strides)[0]), (0, 0, *pads[-2:]), (1, pair(dilations)[0])
        return t.select(conv(t, x, kernel, bias, layouts, *window), down, 0)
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


def conv_transposed(
    t: Tracer,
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
    t: Tracer,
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
    t: Tracer, op: Literal["mean", "max"], x: Symbol, sizes: dict[int, int]
) -> Symbol:
    """`sizes` has the new length of each axis that it pools."""
    if set(sizes.values()) == {1} and op == "mean":
        return t.reduce(op, x, sizes, True)
    for axis, size in sizes.items():
        length = x.shape[axis]
        bins = [slice(n * length // size, -(-(n + 1) * length // size)) for n in range(size)]
        if op == "max":
            with t.tagging("first_tie" if axis == list(sizes)[-1] else "first_row"):
                parts = [t.reduce(op, t.slice(x, axis, each), [axis], True) for each in bins]
                x = t.concat(parts, axis)
        else:
            x = mix(t, x, axis, np.stack([np.eye(length)[each].mean(0) for each in bins]))
    return x


def mix(t: Tracer, x: Any, axis: int, matrix: np.ndarray) -> Symbol:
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
    t: Tracer, x: Any, widths: Sequence[Sequence[int]], mode: Any = "constant", value: Any = 0
) -> Symbol:
    """`mode` is one of `numpy.pad`'s, and a negative width crops."""
    for axis, (before, after) in enumerate(widths):
        x = t.slice(x, axis, slice(max(0, -before), x.shape[axis] + min(0, after)))
    widths = tuple((max(0, int(before)), max(0, int(after))) for before, after in widths)
    axes = [t.own_axis(x, axis) for axis, both in enumerate(widths) if any(both)]
    if axes and mode == "constant":
        return t.apply("pad", x, widths=widths, value=float(value or 0))
    for axis in axes:
        x = t.take(x, np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)
    return t.lift(x)


def flip(t: Tracer, x: Symbol, axes: Any) -> Symbol:
    for axis in np.ravel(axes):
        x = t.slice(x, axis, slice(None, None, -1))
    return x


def roll(t: Tracer, x: Symbol, shifts: Any, axes: Any) -> Symbol:
    for shift, axis in zip(np.ravel(shifts), np.ravel(axes), strict=True):
        if cut := -shift % x.shape[axis]:
            x = t.concat(t.split(x, axis, (cut, x.shape[axis] - cut))[::-1], axis)
    return x


def tile(t: Tracer, x: Any, counts: Sequence[int]) -> Symbol:
    x = t.reshape(x, (1,) * (len(counts) - x.ndim) + tuple(x.shape))
    for axis, count in enumerate(map(int, counts)):
        if x.shape[axis] == 1:
            x = t.expand(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        elif count > 1:
            x = t.concat([x] * count, axis)
    return x
