"""TensorFlow's operations, as the graph's.

A handler takes the tracer, the operation and its inputs.
"""

from functools import partial, reduce
from typing import Any

import numpy as np

from crosstrain.graph import functions, losses, special, windows
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.keras import indexing_ops, window_ops
from crosstrain.importers.operators import Handler, from_inputs, primitive, shared_operators
from crosstrain.importers.tracer import Tracer


def _reduction(name: str, t: Tracer, op: Any, x: Symbol, axes: Any) -> Symbol:
    return t.reduce(name, x, np.ravel(axes).tolist(), op.get_attr("keep_dims"))


def _reshape(t: Tracer, op: Any, x: Any, *_: Any) -> Symbol:
    return t.reshape(x, op.outputs[0].shape)


def _split(t: Tracer, op: Any, x: Symbol, axis: Any) -> list[Symbol]:
    return t.split(x, int(axis), (each.shape[int(axis)] for each in op.outputs))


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


def _floor_divide(t: Tracer, op: Any, a: Any, b: Any) -> Symbol:
    if op.outputs[0].dtype.is_floating:
        return functions.floor(t, a / b)
    return t.cast(functions.rounded(t, (a - t.elementwise("remainder", a, b)) / b), "int")


def _truncated_remainder(t: Tracer, _: Any, a: Any, b: Any) -> Symbol:
    return t.apply("sign", a) * (t.apply("abs", a) % t.apply("abs", b))


def _bucketize(t: Tracer, op: Any, x: Symbol) -> Symbol:
    is_past = t.unsqueeze(x, -1) >= np.array(op.get_attr("boundaries"))
    return t.cast(t.reduce("sum", is_past, [-1], False), "int")


def _flip(t: Tracer, _: Any, x: Symbol, axes: Any) -> Symbol:
    """`Bidirectional` undoes the flip with which its backward layer ends."""
    last = t.builder.last
    is_flipped = last and last.op == "flip" and last.outputs == (x.name,)
    if last and is_flipped and last.attributes["axes"] == tuple(np.ravel(axes)):
        return Symbol(t, last.inputs[0])
    return windows.flip(t, x, axes)


def _as_diagonal(t: Tracer, op: Any, x: Symbol, offsets: Any, *others: Any) -> Symbol:
    if np.any(offsets) or tuple(op.outputs[0].shape[-2:]) != (x.shape[-1],) * 2:
        raise Unsupported("it is not the main diagonal of a square")
    return t.where(np.eye(x.shape[-1], dtype=bool), t.unsqueeze(x, -1), others[-1])


def _to_hsv(t: Tracer, op: Any, x: Symbol) -> Symbol:
    red, green, blue = t.unbind(x, -1)
    value = t.reduce("max", x, [-1], False)
    spread = value + t.reduce("max", -x, [-1], False)
    sixth = _divide_or_zero(t, op, 1 / 6, spread)
    hue = t.where(green >= value, (blue - red) * sixth + 2 / 6, (red - green) * sixth + 4 / 6)
    hue = t.where(red >= value, (green - blue) * sixth, hue)
    saturation = t.where(value > 0, _divide_or_zero(t, op, spread, value), 0.0)
    return t.stack([t.where(hue < 0, hue + 1, hue), saturation, value], -1)


def _to_rgb(t: Tracer, _: Any, x: Symbol) -> Symbol:
    hue, saturation, value = t.split(x, -1, (1, 1, 1))
    ramps = t.apply("abs", hue * 6 - np.array([3, 2, 4])) * np.array([1, -1, -1])
    shares = functions.clip(t, ramps + np.array([-1, 2, 2]), 0.0, 1.0, 1.0)
    return (1 - saturation + saturation * shares) * value


_POWERS = 2 ** np.arange(32)
_SAME = "Abs Sign Exp Log Sqrt Rsqrt Erf Sin Cos Asin Acos Atan Tanh Relu Relu6 Sigmoid"
_RENAMED = {"Neg": "negative", "StopGradient": "stop_gradient"}
OPERATIONS: dict[str, Handler] = {
    **indexing_ops.OPERATIONS,
    **window_ops.OPERATIONS,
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
        Asinh="asinh",
        Acosh="acosh",
        Atanh="atanh",
        Atan2="atan2",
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
        Roll="roll",
        Tile="tile",
    ),
    **{name: primitive(name.lower()) for name in _SAME.split()},
    **{name: primitive(own) for name, own in _RENAMED.items()},
    **{name: partial(_reduction, name.lower()) for name in ("Sum", "Mean", "Max")},
    **dict.fromkeys(("Identity", "EnsureShape", "CheckNumerics"), lambda t, _, x: x),
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), _reshape),
    **dict.fromkeys(("Add", "AddV2", "AddN"), lambda t, _, *xs: reduce(lambda a, b: a + b, xs)),
    "IdentityN": lambda t, _, *xs: list(xs),
    "Min": lambda t, op, x, axes: -_reduction("max", t, op, -x, axes),
    "Prod": lambda t, op, x, axes: functions.prod(
        t, x, np.ravel(axes).tolist(), op.get_attr("keep_dims")
    ),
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
    **dict.fromkeys(("Round", "Rint"), from_inputs(functions.rounded)),
    "FloorMod": lambda t, _, a, b: t.elementwise("remainder", a, b),
    "TruncateMod": _truncated_remainder,
    "FloorDiv": _floor_divide,
    "BitwiseAnd": lambda t, _, a, b: functions.bitwise(t, "multiply", a, b),
    "BitwiseOr": lambda t, _, a, b: functions.bitwise(t, "add", a, b),
    "LeftShift": lambda t, _, x, count: x * t.take(_POWERS, count, 0),
    "RightShift": lambda t, op, x, count: _floor_divide(t, op, x, t.take(_POWERS, count, 0)),
    "Lgamma": from_inputs(special.log_gamma),
    "Digamma": from_inputs(special.digamma),
    "Bucketize": _bucketize,
    "ReverseV2": _flip,
    "MatrixDiagV3": _as_diagonal,
    "Fill": lambda t, op, _, x: t.expand(x, op.outputs[0].shape),
    "PreventGradient": lambda t, _, x: x,
    "RGBToHSV": _to_hsv,
    "HSVToRGB": _to_rgb,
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
    "MatMul": partial(_matmul, ("transpose_a", "transpose_b")),
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3"), partial(_matmul, ("adj_x", "adj_y"))),
    "Einsum": lambda t, op, *xs: functions.einsum(t, op.get_attr("equation").decode(), xs),
    "ConcatV2": lambda t, _, *xs: t.concat(xs[:-1], int(xs[-1])),
    "Pack": lambda t, op, *xs: t.stack(xs, op.get_attr("axis")),
    "Unpack": lambda t, op, x: t.unbind(x, op.get_attr("axis")),
    "Split": lambda t, op, axis, x: _split(t, op, x, axis),
    "SplitV": lambda t, op, x, _, axis: _split(t, op, x, axis),
    "BroadcastTo": lambda t, op, x, _: t.expand(x, op.outputs[0].shape),
    "Pad": from_inputs(windows.pad),
    "PadV2": lambda t, _, x, widths, value: windows.pad(t, x, widths, value=value),
    "MirrorPad": lambda t, op, x, widths: windows.pad(
        t, x, widths, op.get_attr("mode").decode().lower()
    ),
}
