"""TensorFlow's convolutions, pools, patches and resizes, as the graph's."""

from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import windows
from crosstrain.graph.operations import Pads, edges_of, same_pads
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.graph.windows import for_each_axis
from crosstrain.importers.keras.constants import computed
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer

_RESIZES = {
    "ResizeNearestNeighbor": "nearest",
    "ResizeBilinear": "bilinear",
    "ResizeBicubic": "bicubic",
    "ResizeArea": "area",
    "ScaleAndTranslate": "filtered",
}


def _pads(x: Any, layout: str, span: Any, strides: Any, padding: Any) -> Pads:
    """A sequence is padded as an image that is one pixel high."""
    area = _area(x, layout)
    span, strides = (for_each_axis(each, len(area) + 2) for each in (span, strides))
    is_same = (padding.decode() if isinstance(padding, bytes) else padding).lower() == "same"
    return same_pads(area, span, strides) if is_same else (0, 0) * len(area)


def _area(x: Any, layout: str) -> list[int]:
    area = list(x.shape[2:] if layout == "NCHW" else x.shape[1:-1])
    return area if len(area) > 1 else [1, *area]


def _layout(data_format: Any) -> str:
    return "NCHW" if data_format in ("channels_first", b"NCHW", b"NCDHW") else "NHWC"


def _span(size: Any, dilations: Any) -> np.ndarray:
    return (np.array(size) - 1) * np.ravel(dilations) + 1


def conv(
    t: Tracer, x: Any, kernel: Any, strides: Any, padding: Any, form: Any, dilations: Any
) -> Symbol:
    pads = _pads(x, _layout(form), _span(kernel.shape[:-2], dilations), strides, padding)
    return windows.conv(t, x, kernel, None, (_layout(form), "HWIO"), strides, pads, dilations)


def depthwise(t: Tracer, x: Any, kernel: Any, *window: Any) -> Symbol:
    return conv(t, x, t.reshape(kernel, (*kernel.shape[:-2], 1, -1)), *window)


def separable(t: Tracer, x: Any, first: Any, pointwise: Any, *window: Any) -> Symbol:
    return conv(t, depthwise(t, x, first, *window), pointwise, 1, "valid", window[2], 1)


def _spatial(op: Any, name: str) -> list[int]:
    values = op.get_attr(name)
    return values[2:] if _layout(op.get_attr("data_format")) == "NCHW" else values[1:-1]


def _plain_conv(convolve: Handler, t: Tracer, op: Any, x: Any, kernel: Any) -> Symbol:
    if op.get_attr("padding") == b"EXPLICIT":
        x = windows.pad(t, x, np.reshape(op.get_attr("explicit_paddings"), (4, 2)).tolist())
    window = op.get_attr("padding"), op.get_attr("data_format"), _spatial(op, "dilations")
    return convolve(t, x, kernel, _spatial(op, "strides"), *window)


def _conv_transposed(t: Tracer, op: Any, _: Any, kernel: Any, x: Any) -> Symbol:
    layout, made, rank = _layout(op.get_attr("data_format")), op.outputs[0], x.ndim
    strides, dilations = _spatial(op, "strides"), _spatial(op, "dilations")
    pads = _pads(made, layout, _span(kernel.shape[:-2], dilations), strides, op.get_attr("padding"))
    kernel = t.transpose(kernel, (rank - 1, rank - 2, *range(rank - 2)))
    window = strides, pads[::2], _area(made, layout), dilations
    return windows.conv_transposed(t, x, kernel, layout, *window)


def _pool(name: Any, t: Tracer, op: Any, x: Symbol) -> Symbol:
    layout = _layout(op.get_attr("data_format"))
    size, strides = _spatial(op, "ksize"), _spatial(op, "strides")
    pads = _pads(x, layout, size, strides, op.get_attr("padding"))
    return windows.pool(t, name, x, layout, size, strides, pads)


def pool3d(
    name: Any, t: Tracer, x: Symbol, size: Any, strides: Any, padding: str, form: str, _: Any
) -> Symbol:
    layout = _layout(form.encode())
    size, strides = (e[2:] if layout == "NCHW" else e[1:-1] for e in (size, strides))
    pads = _pads(x, layout, size, strides, padding)
    return windows.pool(t, name, x, layout, size, strides, pads)


def _bias_add(t: Tracer, op: Any, x: Any, bias: Any) -> Symbol:
    axis = 1 if _layout(op.get_attr("data_format")) == "NCHW" else x.ndim - 1
    return t.apply("bias_add", x, bias, axis=axis)


def _resize(t: Tracer, op: Any, x: Symbol, *settings: Any) -> Symbol:
    if any(isinstance(each, Symbol) for each in settings):
        raise Unsupported("its size or its scale depends on the data")
    mode = _RESIZES[op.type]
    is_usual = mode in ("nearest", "bilinear") and op.get_attr("half_pixel_centers")
    matrices = {
        axis: _centred(mode, x.shape[axis], settings[0][axis - 1])
        if is_usual
        else _measured(op, axis, x.shape[axis], *settings)
        for axis in (1, 2)
    }
    return windows.resize(t, x, mode, matrices)


def _centred(mode: str, old: int, new: int) -> np.ndarray:
    """As TensorFlow does, work out where to sample in float32."""
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5)) * np.float32(old / new)
    if mode == "nearest":
        return np.eye(old)[np.minimum(places.astype(int), old - 1)]
    distances = np.clip(places - np.float32(0.5), 0, old - 1)[:, None] - np.arange(old)
    return np.maximum(1 - abs(distances), 0)


def _measured(op: Any, axis: int, length: int, size: Any, *moves: Any) -> np.ndarray:
    """Resize an identity along one axis. The other has one pixel, and is left as it is."""
    is_own = np.arange(1, 3) == axis
    settings = (np.where(is_own, *pair) for pair in zip((size, *moves), (1, 1, 0), strict=False))
    identity = np.expand_dims(np.eye(length)[None], 3 - axis)
    return computed(op, [identity, *settings])[0].reshape(-1, length).astype(float)


def _patches(t: Tracer, op: Any, x: Symbol) -> Symbol:
    size, strides = (op.get_attr(name)[1:-1] for name in ("ksizes", "strides"))
    rates = op.get_attr("rates")[1:-1] if x.ndim == 4 else [1] * len(size)
    pads = _pads(x, "NHWC", _span(size, rates), strides, op.get_attr("padding"))
    x = windows.pad(t, x, edges_of(pads))
    for side in reversed(range(len(size))):
        starts = np.arange(op.outputs[0].shape[1 + side]) * strides[side]
        x = t.take(x, starts[:, None] + np.arange(size[side]) * rates[side], 1 + side)
    order = (0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), -1)
    return t.reshape(t.transpose(x, order), op.outputs[0].shape)


def _blocks(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """Move square blocks of pixels into the channels, or out of them."""
    if op.get_attr("data_format") != b"NHWC":
        raise Unsupported("its channels are not last")
    (count, height, width, _), side = x.shape, op.get_attr("block_size")
    parts = height // side, side, width // side, side
    blocks = (height, width, side, side) if op.type == "DepthToSpace" else parts
    moved = t.transpose(t.reshape(x, (count, *blocks, -1)), (0, 1, 3, 2, 4, 5))
    return t.reshape(moved, op.outputs[0].shape)


OPERATIONS: dict[str, Handler] = {
    **dict.fromkeys(("Conv2D", "Conv3D"), partial(_plain_conv, conv)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _conv_transposed),
    "MaxPool": partial(_pool, "max_pool"),
    "AvgPool": partial(_pool, "avg_pool"),
    **dict.fromkeys(("ExtractImagePatches", "ExtractVolumePatches"), _patches),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(_RESIZES, _resize),
    "DepthwiseConv2dNative": partial(_plain_conv, depthwise),
    "BiasAdd": _bias_add,
}
