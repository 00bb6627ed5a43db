"""TensorFlow's operations and Keras's composites, as the graph's.

Each function takes the tracer. An operation's then takes the operation and its inputs, and a
composite's the arguments of Keras's own function. A layer's takes the layer and its weights first.
"""

from functools import partial, reduce
from typing import Any

import numpy as np

from crosstrain.graph import draws, functions, indexing, losses, ordering, windows
from crosstrain.graph.operations import Pads, edges_of, same_pads
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.graph.windows import pair
from crosstrain.importers import stateful
from crosstrain.importers.operators import Handler, from_inputs, primitive, shared_operators
from crosstrain.importers.tracer import Tracer


def _reduction(name: str, t: Tracer, op: Any, x: Symbol, axes: Any) -> Symbol:
    return t.reduce(name, x, np.ravel(axes).tolist(), op.get_attr("keep_dims"))


def _reshape(t: Tracer, op: Any, x: Any, *_: Any) -> Symbol:
    return t.reshape(x, op.outputs[0].shape)


def _pads(x: Any, layout: str, span: Any, strides: Any, padding: Any) -> Pads:
    is_same = (padding.decode() if isinstance(padding, bytes) else padding).lower() == "same"
    return same_pads(_area(x, layout), pair(span), pair(strides)) if is_same else (0, 0, 0, 0)


def _area(x: Any, layout: str) -> list[int]:
    return [1, *(x.shape[2:] if layout == "NCHW" else x.shape[1:-1])][-2:]


def _layout(data_format: Any) -> str:
    return "NCHW" if data_format in ("channels_first", b"NCHW") else "NHWC"


def _conv(
    t: Tracer, x: Any, kernel: Any, strides: Any, padding: Any, form: Any, dilations: Any
) -> Symbol:
    span = (np.array(pair(kernel.shape[:-2])) - 1) * pair(dilations) + 1
    pads = _pads(x, _layout(form), span, strides, padding)
    return windows.conv(t, x, kernel, None, (_layout(form), "HWIO"), strides, pads, dilations)


def _depthwise(t: Tracer, x: Any, kernel: Any, *window: Any) -> Symbol:
    return _conv(t, x, t.reshape(kernel, (*kernel.shape[:-2], 1, -1)), *window)


def _separable(t: Tracer, x: Any, depthwise: Any, pointwise: Any, *window: Any) -> Symbol:
    return _conv(t, _depthwise(t, x, depthwise, *window), pointwise, 1, "valid", window[2], 1)


def _spatial(op: Any, name: str) -> list[int]:
    values = op.get_attr(name)
    return values[2:] if _layout(op.get_attr("data_format")) == "NCHW" else values[1:3]


def _plain_conv(convolve: Handler, t: Tracer, op: Any, x: Any, kernel: Any) -> Symbol:
    if op.get_attr("padding") == b"EXPLICIT":
        x = windows.pad(t, x, np.reshape(op.get_attr("explicit_paddings"), (4, 2)).tolist())
    window = op.get_attr("padding"), op.get_attr("data_format"), _spatial(op, "dilations")
    return convolve(t, x, kernel, _spatial(op, "strides"), *window)


def _conv_transposed(t: Tracer, op: Any, _: Any, kernel: Any, x: Any) -> Symbol:
    layout, made = _layout(op.get_attr("data_format")), op.outputs[0]
    strides, dilations = _spatial(op, "strides"), _spatial(op, "dilations")
    span = (np.array(kernel.shape[:2]) - 1) * dilations + 1
    top, _, left, _ = _pads(made, layout, span, strides, op.get_attr("padding"))
    window = strides, (top, left), pair(_area(made, layout)), dilations
    return windows.conv_transposed(t, x, t.transpose(kernel, (3, 2, 0, 1)), layout, *window)


def _pool(name: Any, t: Tracer, op: Any, x: Symbol) -> Symbol:
    layout = _layout(op.get_attr("data_format"))
    size, strides = _spatial(op, "ksize"), _spatial(op, "strides")
    pads = _pads(x, layout, size, strides, op.get_attr("padding"))
    return windows.pool(t, name, x, layout, size, strides, pads)


def _bias_add(t: Tracer, op: Any, x: Any, bias: Any) -> Symbol:
    axis = 1 if _layout(op.get_attr("data_format")) == "NCHW" else x.ndim - 1
    return t.apply("bias_add", x, bias, axis=axis)


def _strided_slice(t: Tracer, op: Any, x: Symbol, *bounds: Any) -> Symbol:
    if any(isinstance(each, Symbol) for each in bounds):
        raise Unsupported("its bounds depend on the data")

    def has(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    places = [place for place in range(len(bounds[0])) if not has("new_axis", place)]
    axis = 0
    for place in places:
        start, stop, step = (int(each[place]) for each in bounds)
        if has("ellipsis", place):
            axis += x.ndim - len(places)
        elif has("shrink_axis", place):
            x = t.slice(x, axis, slice(start, start + 1 or None))
        else:
            ends = None if has("begin", place) else start, None if has("end", place) else stop
            x = t.slice(x, axis, slice(*ends, step))
        axis += 1
    return _reshape(t, op, x)


def _slice(t: Tracer, op: Any, x: Symbol, starts: Any, _: Any) -> Symbol:
    for axis, (start, length) in enumerate(zip(starts, op.outputs[0].shape, strict=True)):
        x = t.slice(x, axis, slice(start, start + length))
    return x


def _split(t: Tracer, op: Any, x: Symbol, axis: Any) -> list[Symbol]:
    return t.split(x, int(axis), (each.shape[int(axis)] for each in op.outputs))


def _gather(t: Tracer, op: Any, x: Any, index: Any, axis: Any = 0) -> Symbol:
    if not (count := op.get_attr("batch_dims")):
        return t.take(x, index, int(axis))
    if count % x.ndim != x.ndim - 1:
        raise Unsupported("it has batch_dims, and takes more than single values")
    picked = indexing.take_along(t, x, t.reshape(index, (*x.shape[:-1], -1)), -1)
    return _reshape(t, op, picked)


def _one_hot(t: Tracer, op: Any, index: Any, depth: Any, on: Any, off: Any) -> Symbol:
    """An index that is outside gives a row of `off`."""
    places = t.elementwise("equal", t.unsqueeze(index, -1), np.arange(int(depth)))
    return t.move(t.where(places, on, off), -1, op.get_attr("axis"))


def _select(t: Tracer, _: Any, condition: Any, a: Any, b: Any) -> Symbol:
    return t.where(t.reshape(condition, (*condition.shape, *[1] * (a.ndim - condition.ndim))), a, b)


def _in_top(t: Tracer, _: Any, x: Symbol, labels: Any, count: Any) -> Symbol:
    is_above = x > t.unsqueeze(losses.picked(t, x, labels), -1)
    return t.reduce("sum", is_above, [-1], False) < int(count)


def _diagonal(t: Tracer, _: Any, x: Symbol, offsets: Any, __: Any) -> Symbol:
    if np.any(offsets):
        raise Unsupported("it is not the main diagonal")
    return functions.diagonal(t, x)


def _band(t: Tracer, _: Any, x: Symbol, below: Any, above: Any) -> Symbol:
    """A negative width keeps that whole triangle."""
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    is_kept = ((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above))
    return t.cast(t.where(is_kept, x, 0), t.dtype(x))


def _any(t: Tracer, op: Any, x: Symbol, axes: Any) -> Symbol:
    keep = op.get_attr("keep_dims")
    return functions.any_of(t, x, np.ravel(axes).tolist(), keep, op.type == "All")


def _resize(t: Tracer, op: Any, x: Symbol, _: Any) -> Symbol:
    """As TensorFlow does, it works out where to sample in float32."""
    matrices, is_nearest = {}, op.type == "ResizeNearestNeighbor"
    for axis in (1, 2):
        old, new = x.shape[axis], op.outputs[0].shape[axis]
        if op.get_attr("align_corners") or not op.get_attr("half_pixel_centers"):
            raise Unsupported("it does not sample at the pixels' centres")
        places = (np.arange(new, dtype=np.float32) + np.float32(0.5)) * np.float32(old / new)
        if is_nearest:
            matrices[axis] = np.eye(old)[np.minimum(places.astype(int), old - 1)]
        else:
            distances = np.clip(places - np.float32(0.5), 0, old - 1)[:, None] - np.arange(old)
            matrices[axis] = np.maximum(1 - abs(distances), 0)
    return windows.resize(t, x, "nearest" if is_nearest else "bilinear", matrices)


def _patches(t: Tracer, op: Any, x: Symbol) -> Symbol:
    size, strides, rates = (op.get_attr(name)[1:3] for name in ("ksizes", "strides", "rates"))
    pads = _pads(x, "NHWC", (np.array(size) - 1) * rates + 1, strides, op.get_attr("padding"))
    x = windows.pad(t, x, edges_of(pads))
    for side in (1, 0):
        starts = np.arange(op.outputs[0].shape[1 + side]) * strides[side]
        x = t.take(x, starts[:, None] + np.arange(size[side]) * rates[side], 1 + side)
    return _reshape(t, op, t.transpose(x, (0, 1, 3, 2, 4, 5)))


def _matmul(names: tuple[str, str], t: Tracer, op: Any, a: Any, b: Any) -> Symbol:
    return functions.matmul(t, a, b, *map(op.get_attr, names))


def _cast(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """The model is traced in float64, so a cast to that is one to its layer's own type."""
    name = op.outputs[0].dtype.name
    return t.cast(x, "float") if name == "float64" else t.converted(x, name)


def _selu(t: Tracer, _: Any, x: Symbol) -> Symbol:
    """TensorFlow's gradient at 0 is that of the linear side."""
    with t.tagging("inclusive"):
        return functions.selu(t, x)


def _divide_or_zero(t: Tracer, _: Any, a: Any, b: Any) -> Symbol:
    is_zero = t.elementwise("equal", b, 0)
    return t.where(is_zero, 0.0, a / t.where(is_zero, 1.0, b))


_SAME = "Abs Sign Exp Log Sqrt Rsqrt Erf Sin Cos Asin Acos Atan Tanh Relu Relu6 Sigmoid"
_RENAMED = {"Neg": "negative", "StopGradient": "stop_gradient"}
OPERATIONS: dict[str, Handler] = {
    **shared_operators(
        Sub="subtract",
        Mul="multiply",
        RealDiv="divide",
        Reciprocal="reciprocal",
        Square="square",
        Log1p="log1p",
        Expm1="expm1",
        Tan="tan",
        Sinh="sinh",
        Cosh="cosh",
        IsFinite="isfinite",
        IsInf="isinf",
        Floor="floor",
        Ceil="ceil",
        Equal="equal",
        NotEqual="not_equal",
        Less="less",
        LessEqual="less_equal",
        Greater="greater",
        GreaterEqual="greater_equal",
        LogicalAnd="logical_and",
        LogicalOr="logical_or",
        LogicalNot="logical_not",
        SelectV2="where",
        Transpose="transpose",
        ReverseV2="flip",
        Roll="roll",
        Tile="tile",
    ),
    **{name: primitive(name.lower()) for name in _SAME.split()},
    **{name: primitive(own) for name, own in _RENAMED.items()},
    **{name: partial(_reduction, name.lower()) for name in ("Sum", "Mean", "Max")},
    **dict.fromkeys(("Identity", "ReadVariableOp", "EnsureShape"), lambda t, _, x: x),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), _reshape),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("Add", "AddV2", "AddN"), lambda t, _, *xs: reduce(lambda a, b: a + b, xs)),
    "IdentityN": lambda t, _, *xs: list(xs),
    "Min": lambda t, op, x, axes: -_reduction("max", t, op, -x, axes),
    "Prod": lambda t, op, x, axes: functions.prod(
        t, x, np.ravel(axes).tolist(), op.get_attr("keep_dims")
    ),
    "TopKV2": lambda t, _, x, count: ordering.top_k(t, x, int(count), -1, True),
    "MatrixBandPart": _band,
    "MulNoNan": lambda t, _, a, b: t.where(t.elementwise("equal", b, 0), 0.0, a) * b,
    "Cast": _cast,
    "OneHot": _one_hot,
    "Select": _select,
    "Any": _any,
    "All": _any,
    "ArgMax": lambda t, _, x, axis: functions.argmax(t, x, int(axis)),
    "ArgMin": lambda t, _, x, axis: functions.argmax(t, -x, int(axis)),
    "InTopKV2": _in_top,
    "Round": from_inputs(functions.rounded),
    "IsNan": from_inputs(functions.is_nan),
    "Xlogy": from_inputs(losses.xlogy),
    "L2Loss": lambda t, _, x: losses.reduced(t, x * x, "sum") * 0.5,
    "MatrixDiagPartV3": _diagonal,
    "SoftmaxCrossEntropyWithLogits": from_inputs(losses.soft_cross_entropy),
    "SparseSoftmaxCrossEntropyWithLogits": from_inputs(losses.cross_entropy),
    "Softmax": lambda t, _, x: functions.softmax(t, x, -1),
    "LogSoftmax": lambda t, _, x: functions.softmax(t, x, -1, "log_softmax"),
    "DivNoNan": _divide_or_zero,
    "SquaredDifference": lambda t, _, a, b: functions.power(t, a - b, 2),
    "Pow": lambda t, _, x, exponent: functions.power(t, x, exponent, positive_base=True),
    "Erfc": lambda t, _, x: 1 - t.apply("erf", x),
    # A tie's gradient goes to the first.
    "Maximum": lambda t, _, a, b: t.where(a >= b, a, b),
    "Minimum": lambda t, _, a, b: t.where(a <= b, a, b),
    "LeakyRelu": lambda t, op, x: t.apply("leaky_relu", x, slope=op.get_attr("alpha")),
    "Elu": from_inputs(functions.elu),
    "Selu": _selu,
    "Softplus": lambda t, _, x: functions.softplus(t, x, threshold=34.0),
    "Softsign": lambda t, _, x: x / (t.apply("abs", x) + 1),
    "BiasAdd": _bias_add,
    "MatMul": partial(_matmul, ("transpose_a", "transpose_b")),
    "BatchMatMulV2": partial(_matmul, ("adj_x", "adj_y")),
    "Einsum": lambda t, op, *xs: functions.einsum(t, op.get_attr("equation").decode(), xs),
    "Conv2D": partial(_plain_conv, _conv),
    "DepthwiseConv2dNative": partial(_plain_conv, _depthwise),
    "Conv2DBackpropInput": _conv_transposed,
    "MaxPool": partial(_pool, "max_pool"),
    "AvgPool": partial(_pool, "avg_pool"),
    "ExtractImagePatches": _patches,
    "ConcatV2": lambda t, _, *xs: t.concat(xs[:-1], int(xs[-1])),
    "Pack": lambda t, op, *xs: t.stack(xs, op.get_attr("axis")),
    "Unpack": lambda t, op, x: t.unbind(x, op.get_attr("axis")),
    "Split": lambda t, op, axis, x: _split(t, op, x, axis),
    "SplitV": lambda t, op, x, _, axis: _split(t, op, x, axis),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "BroadcastTo": lambda t, op, x, _: t.expand(x, op.outputs[0].shape),
    "Pad": from_inputs(windows.pad),
    "PadV2": lambda t, _, x, widths, value: windows.pad(t, x, widths, value=value),
    "MirrorPad": lambda t, op, x, widths: windows.pad(
        t, x, widths, op.get_attr("mode").decode().lower()
    ),
}


def _dropout(t: Tracer, x: Symbol, rate: float, shape: Any, _: Any) -> Symbol:
    lengths = [int(n or own) for n, own in zip(shape or x.shape, x.shape, strict=True)]
    return stateful.dropout(t, x, rate, lengths)


def _uniform(t: Tracer, shape: Any, low: Any, high: Any, dtype: Any, *_: Any) -> Symbol:
    if "int" in str(dtype):
        raise Unsupported("it draws integers")
    drawn = draws.as_uniform(t.draw([int(length) for length in shape]))
    return drawn * ((1 if high is None else high) - low) + low


FUNCTIONS: dict[str, Handler] = {
    "conv": _conv,
    "depthwise_conv": _depthwise,
    "separable_conv": _separable,
    "gelu": lambda t, x, approximate: t.apply("gelu", x, approximate=bool(approximate)),
    "silu": lambda t, x: t.apply("silu", x),
    "hard_silu": lambda t, x: t.apply("hard_swish", x),
    "dropout": _dropout,
    "uniform": _uniform,
}


def _batch_norm(t: Tracer, layer: Any, weights: Any, x: Symbol, training: Any, mask: Any) -> Symbol:
    if mask is not None or getattr(layer, "renorm", False):
        raise Unsupported("it has a mask, or renormalises")
    affine = weights.get("gamma"), weights.get("beta")
    statistics = weights["moving_mean"], weights["moving_variance"]
    momentum = layer.momentum if training and layer.trainable else None
    return stateful.batch_norm(t, x, affine, statistics, layer.axis, layer.epsilon, momentum)


def _layer_norm(t: Tracer, layer: Any, weights: Any, x: Symbol) -> Symbol:
    if layer.rms_scaling:
        raise Unsupported("it has rms_scaling; use RMSNormalization")
    axes = sorted(axis % x.ndim for axis in np.ravel(layer.axis))
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    affine = weights.get("gamma"), weights.get("beta")
    y = functions.layer_norm(t, t.transpose(x, order), len(axes), *affine, layer.epsilon)
    return t.transpose(y, np.argsort(order).tolist())


LAYERS: dict[str, Handler] = {"BatchNormalization": _batch_norm, "LayerNormalization": _layer_norm}
