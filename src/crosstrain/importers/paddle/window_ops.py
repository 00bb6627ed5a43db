"""Paddle's convolutions, pools and resizing, and its other operators on maps."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from crosstrain.graph import functions, indexing, losses, sampling, windows
from crosstrain.graph.operations import Pads, same_pads
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.operators import Handler
from crosstrain.importers.paddle.arguments import number, numbers, with_attributes
from crosstrain.importers.tracer import Tracer


def _layout(op: Any) -> str:
    return "NHWC" if op.attrs().get("data_format", "").endswith("C") else "NCHW"


def _axes(op: Any, x: Any) -> range:
    return range(1, x.ndim - 1) if _layout(op) == "NHWC" else range(2, x.ndim)


def _pads(op: Any, x: Any, span: Sequence[int]) -> Pads:
    options, area = op.attrs(), [x.shape[axis] for axis in _axes(op, x)]
    if options.get("padding_algorithm") == "SAME":
        return same_pads(area, span, options["strides"])
    given = [0] if options.get("padding_algorithm") == "VALID" else options["paddings"]
    return tuple(given) if len(given) == 2 * len(area) else windows.both_sides(given, x.ndim)


def _window(op: Any, x: Any, kernel: Any) -> tuple[Any, Pads, Any]:
    options = op.attrs()
    # Paddle takes no dilation with SAME.
    dilations = 1 if options["padding_algorithm"] == "SAME" else options["dilations"]
    return options["strides"], _pads(op, x, kernel.shape[2:]), dilations


def _conv(t: Tracer, op: Any, x: Any, kernel: Any) -> Symbol:
    return windows.conv(t, x, kernel, None, (_layout(op), "OIHW"), *_window(op, x, kernel))


def _conv_transposed(t: Tracer, op: Any, x: Any, kernel: Any, *_: Any) -> Symbol:
    area = [op.result(0).shape[axis] for axis in _axes(op, x)]
    strides, pads, dilations = _window(op, x, kernel)
    window = strides, pads[::2], area, dilations, op.attrs()["groups"]
    return windows.conv_transposed(t, x, kernel, _layout(op), *window)


def _pool(t: Tracer, op: Any, x: Symbol, size: Any = None) -> Symbol:
    options = op.attrs()
    size = options["kernel_size"] if size is None else numbers(size)
    is_mean = options.get("pooling_type", "max") != "max"
    if options["adaptive"] or options["global_pooling"]:
        sizes = zip(_axes(op, x), size if options["adaptive"] else [1] * len(size), strict=True)
        return windows.adaptive_pool(t, "mean" if is_mean else "max", x, dict(sizes))
    how = {
        "rounds_up": options["ceil_mode"],
        "counts_padding": is_mean and not options["exclusive"],
    }
    window = size, options["strides"], _pads(op, x, size)
    return windows.pool(t, "avg_pool" if is_mean else "max_pool", x, _layout(op), *window, **how)


def _power_pool(t: Tracer, op: Any, x: Symbol) -> Symbol:
    options, size = op.attrs(), op.attrs()["kernel_size"]
    strides, pads, widths = options["strides"], _pads(op, x, size), [(0, 0)] * x.ndim
    for side, axis in enumerate(_axes(op, x)):
        reach = (op.result(0).shape[axis] - 1) * strides[side] + size[side]
        widths[axis] = pads[2 * side], reach - pads[2 * side] - x.shape[axis]
    powers = windows.pad(t, functions.power(t, x, options["norm_type"]), widths)
    means = windows.pool(t, "avg_pool", powers, _layout(op), size, strides, (0, 0, 0, 0))
    return functions.power(t, means * math.prod(size), 1 / options["norm_type"])


def _pool_with_mask(t: Tracer, op: Any, x: Symbol) -> list[Symbol]:
    """The mask has the place in its map of each window's first largest value."""
    y, area, options = _pool(t, op, x), x.shape[2:], op.attrs()
    # The graph's adaptive pool settles ties as Paddle does only over two axes.
    is_picked = options["adaptive"] and len(area) > 2
    if op.result(1).use_empty() and not is_picked:
        return [y]
    places = t.reshape(t.apply("arange", length=math.prod(area)), (1, 1, *area))

    def spread(x: Symbol) -> Symbol:
        for side in reversed(range(len(area))):
            x = t.take(x, _taps(options, side, area[side], y.shape[2 + side]), 2 + side)
        x = t.transpose(x, (0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)))
        return t.reshape(x, (*x.shape[: y.ndim], -1))

    first = functions.argmax(t, values := spread(x), -1)
    is_first = functions.one_hot(t, first, values.shape[-1])
    mask = t.cast(t.reduce("sum", spread(places) * is_first, [-1], False), "int")
    return [losses.picked(t, values, first) if is_picked else y, mask]


def _taps(options: dict[str, Any], side: int, length: int, count: int) -> np.ndarray:
    """List each window's places along an axis. One that is cut short repeats its end."""
    steps = np.arange(count)[:, None]
    if options["adaptive"]:
        starts, stops = steps * length // count, -(-(steps + 1) * length // count)
    else:
        starts = steps * options["strides"][side] - options["paddings"][side]
        stops = starts + options["kernel_size"][side]
    return np.clip(starts + np.arange((stops - starts).max()), 0, np.minimum(stops, length) - 1)


def _unpool(t: Tracer, op: Any, x: Symbol, mask: Symbol, *_: Any) -> Symbol:
    shape = (*x.shape[:2], *op.result(0).shape[2:])
    x, mask = (t.reshape(each, (*shape[:2], -1)) for each in (x, mask))
    zeros = np.broadcast_to(0.0, (*shape[:2], math.prod(shape[2:])))
    return t.reshape(indexing.write(t, zeros, indexing.along(mask, 2), x), shape)


def _patches(op: Any) -> list[Any]:
    options = op.attrs()
    top, left, bottom, right = options["paddings"]
    size, strides, dilations = (tuple(options[e]) for e in ("kernel_sizes", "strides", "dilations"))
    return [size, strides, (top, bottom, left, right), dilations]


def _fold(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """Adding up the windows is a transposed convolution whose kernel is an identity."""
    (size, strides, pads, dilations), area = _patches(op), op.attrs()["output_sizes"]
    rows = (area[0] + pads[0] + pads[1] - (size[0] - 1) * dilations[0] - 1) // strides[0] + 1
    count = math.prod(size)
    x = t.reshape(x, (-1, count, rows, x.shape[2] // rows))
    kernel = np.eye(count).reshape(count, 1, *size)
    with t.tagging("float32"):
        y = windows.conv_transposed(t, x, kernel, "NCHW", strides, pads[::2], area, dilations)
    return t.reshape(y, op.result(0).shape)


def _pad(t: Tracer, op: Any, x: Symbol, widths: Any) -> Symbol:
    options = op.attrs()
    inner = np.reshape(numbers(widths), (3, 2))[::-1].tolist()
    pairs = [(0, 0), (0, 0), *inner] if _layout(op) == "NCHW" else [(0, 0), *inner, (0, 0)]
    return windows.pad(t, x, pairs, windows.PAD_MODES[options["mode"]], options["pad_value"])


def _resize(mode: str, t: Tracer, op: Any, x: Symbol, *given: Any) -> Symbol:
    """Resizing is linear, so what Paddle makes of an identity is its matrix."""
    options, matrices, rank = op.attrs(), {}, x.ndim - 2
    size, sizes, scale = (None if each is None else numbers(each) for each in given)
    size, scale = sizes or size, scale or options["scale"]
    how = {"mode": mode} | {key: options[key] for key in ("align_corners", "align_mode")}
    how["data_format"] = ("NCW", "NCHW", "NCDHW")[rank - 1]
    for side, axis in enumerate(_axes(op, x)):
        length = x.shape[axis]
        lines = np.eye(length).reshape(length, 1, length, *[1] * (rank - 1))
        lines = lines.repeat(length, 3) if rank == 2 else lines
        if scale and not size:
            own, key = np.resize(scale, rank)[side].item(), "scale_factor"
        else:
            own, key = size[side] if size else op.result(0).shape[axis], "size"
        how[key] = [own] * 2 if rank == 2 else [own, 1, 1][:rank]
        with paddle.base.dygraph.guard():
            resized = paddle.nn.functional.interpolate(paddle.to_tensor(lines), **how).numpy()
        matrices[axis] = resized.reshape(length, resized.shape[2], -1)[:, :, 0].T
    return windows.resize(t, x, mode, matrices)


def _affine_grid(t: Tracer, op: Any, theta: Symbol, shape: Any) -> Symbol:
    area, is_aligned = numbers(shape)[2:], op.attrs()["align_corners"]
    # Rounded as Paddle's are, since an identity puts each place on a kink of `grid_sample`.
    lines = [np.arange(n) * (2 / max(n - is_aligned, 1)) - (n - (not is_aligned)) / n for n in area]
    places = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(area)], -1)
    with t.tagging("float32"):
        moved = functions.matmul(t, theta, places.reshape(-1, len(area) + 1), transpose_b=True)
    return t.reshape(t.move(moved, 1, -1), (theta.shape[0], *area, len(area)))


def _grid_sample(t: Tracer, x: Any, grid: Any, mode: str, padding: str, is_aligned: bool) -> Symbol:
    if padding == "border":
        # On the border itself, Paddle's gradient is that of padding with zeros.
        edge = 1 - (not is_aligned) / np.array(x.shape[:1:-1])
        grid, padding = functions.clip(t, t.lift(grid), -edge, edge, 1), "zeros"
    return sampling.grid_sample(t, t.lift(x), t.lift(grid), mode, padding, is_aligned)


def _channels_first(function: Handler, key: str, t: Tracer, op: Any, x: Symbol) -> Symbol:
    axis = -1 if _layout(op) == "NHWC" else 1
    return t.move(function(t, t.move(x, axis, 1), op.attrs()[key]), 1, axis)


def _temporal_shift(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """The rows are clips' frames. Some channels come from the frame before, and some from after."""
    axis, ratio = 4 if _layout(op) == "NHWC" else 2, op.attrs()["shift_ratio"]
    clips = t.reshape(x, (-1, op.attrs()["seg_num"], *x.shape[1:]))
    ends = [0, *(int(np.float32(clips.shape[axis] * n * ratio)) for n in (1, 2)), clips.shape[axis]]
    parts = zip(t.split(clips, axis, np.diff(ends)), (1, -1, 0), strict=True)
    moved = [windows.pad(t, each, [(0, 0), (n, -n), *[(0, 0)] * 3]) for each, n in parts]
    return t.reshape(t.concat(moved, axis), x.shape)


def _channel_shuffle(t: Tracer, x: Symbol, groups: int) -> Symbol:
    return t.take(x, np.arange(x.shape[1]).reshape(groups, -1).T.ravel(), 1)


WINDOWS: dict[str, Handler] = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv3d"), _conv),
    **dict.fromkeys(
        ("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose"), _conv_transposed
    ),
    **dict.fromkeys(("pool2d", "pool3d"), _pool),
    **dict.fromkeys(("max_pool2d_with_index", "max_pool3d_with_index"), _pool_with_mask),
    **dict.fromkeys(("unpool", "unpool3d"), _unpool),
    **{
        f"{mode}_interp": partial(_resize, mode)
        for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
    },
    "lp_pool2d": _power_pool,
    "unfold": lambda t, op, x: windows.unfold(t, x, *_patches(op)),
    "fold": _fold,
    "temporal_shift": _temporal_shift,
    "pad": lambda t, op, x, value: windows.pad(
        t, x, np.reshape(op.attrs()["paddings"], (-1, 2)).tolist(), value=number(value)
    ),
    "pad3d": _pad,
    "grid_sample": with_attributes(_grid_sample, "mode", "padding_mode", "align_corners"),
    "affine_grid": _affine_grid,
    "pixel_shuffle": partial(_channels_first, windows.pixel_shuffle, "upscale_factor"),
    "pixel_unshuffle": partial(_channels_first, windows.pixel_unshuffle, "downscale_factor"),
    "channel_shuffle": partial(_channels_first, _channel_shuffle, "groups"),
}
