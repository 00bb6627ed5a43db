"""Paddle's operators, as the graph's. A function takes the tracer, the operator and its inputs.

This file has the arithmetic, the activations and the norms, and gathers the other files' tables.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import functions, losses, special
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import stateful
from crosstrain.importers.operators import USUAL_NAMES, Handler, primitive, shared_operators
from crosstrain.importers.paddle.arguments import are_constant, dtype_of, number, with_attributes
from crosstrain.importers.paddle.indexing_ops import INDEXING
from crosstrain.importers.paddle.losses import LOSSES, with_gradient
from crosstrain.importers.paddle.random_ops import RANDOM
from crosstrain.importers.paddle.recurrent import recurrent_layers
from crosstrain.importers.paddle.reducing_ops import REDUCING
from crosstrain.importers.paddle.shape_ops import SHAPES
from crosstrain.importers.paddle.window_ops import WINDOWS
from crosstrain.importers.tracer import Tracer


def _clip(t: Tracer, _: Any, x: Symbol, low: Any, high: Any) -> Symbol:
    """A value that is on a bound keeps its gradient."""
    with t.tagging("exclusive"):
        return t.where(x <= low, low, t.where(x >= high, high, x))


def _scale(t: Tracer, op: Any, x: Any, factor: Any) -> Any:
    options, factor = op.attrs(), np.reshape(factor, ()) if are_constant(factor) else factor
    bias, is_after = options["bias"], options["bias_after_scale"]
    y = x * factor if is_after else (x + bias) * factor
    return t.cast(y + bias if is_after and bias else y, dtype_of(op))


def _extreme(is_largest: bool, t: Tracer, _: Any, a: Any, b: Any) -> Symbol:
    """Equal values share the gradient."""
    with t.tagging("halving"):
        return t.where(a > b if is_largest else a < b, a, b)


def _remainder(t: Tracer, _: Any, a: Any, b: Any) -> Any:
    return a % b if are_constant(a, b) else t.elementwise("remainder", a, b)


def _floor_divide(t: Tracer, op: Any, a: Any, b: Any) -> Any:
    if are_constant(a, b):
        return a // b
    whole = t.apply("stop_gradient", (a - _remainder(t, op, a, b)) / b)
    return t.cast(functions.rounded(t, whole), dtype_of(op))


def _xor(t: Tracer, op: Any, a: Any, b: Any) -> Symbol:
    if dtype_of(op) == "bool":
        return functions.not_equal(t, t.cast(a, "bool"), t.cast(b, "bool"))
    return a + b - 2 * functions.bitwise(t, "multiply", a, b)


def _is_close(t: Tracer, op: Any, a: Any, b: Any, relative: Any, absolute: Any) -> Symbol:
    if op.attrs()["equal_nan"]:
        raise Unsupported("it takes NaNs to be equal")
    gaps, room = t.apply("abs", a - b), t.apply("abs", b) * number(relative) + number(absolute)
    return t.where(gaps < math.inf, gaps <= room, t.elementwise("equal", a, b)) > 0


def _logit(t: Tracer, x: Symbol, margin: float) -> Symbol:
    x = _clip(t, None, x, margin, 1 - margin) if margin else x
    return t.apply("log", x / (1 - x))


def _batch_norm(t: Tracer, op: Any, x: Symbol, mean: Any, variance: Any, *affine: Any) -> Symbol:
    options = op.attrs()
    is_stored = options["use_global_stats"] or (
        options["is_test"] and not options["trainable_statistics"]
    )
    axis = 1 if options["data_format"] == "NCHW" else -1
    momentum = None if is_stored else options["momentum"]
    return stateful.batch_norm(t, x, affine, (mean, variance), axis, options["epsilon"], momentum)


def _layer_norm(t: Tracer, op: Any, x: Symbol, weight: Any, bias: Any) -> Symbol:
    count = x.ndim - op.attrs()["begin_norm_axis"]
    return functions.layer_norm(t, x, count, weight, bias, op.attrs()["epsilon"])


def _group_norm(t: Tracer, op: Any, x: Symbol, weight: Any, bias: Any) -> Symbol:
    options = op.attrs()
    axis = -1 if options.get("data_format", "NCHW").endswith("C") else 1
    groups = options.get("groups", x.shape[axis])
    y = functions.group_norm(t, t.move(x, axis, 1), groups, weight, bias, options["epsilon"])
    return t.move(y, 1, axis)


def _spectral_norm(t: Tracer, op: Any, weight: Symbol, u: Symbol, v: Symbol) -> Symbol:
    """Unlike the hook, this kernel starts from the same vectors in every pass."""
    options = op.attrs()
    moved = t.move(weight, options["dim"], 0)
    matrix = t.apply("stop_gradient", moving := t.reshape(moved, (u.shape[0], -1)))

    def unit(x: Symbol) -> Symbol:
        return x / (functions.norm(t, x, 2, [0], False) + options["eps"])

    for _ in range(options["power_iters"]):
        v = unit(t.reduce("sum", matrix * t.unsqueeze(u, 1), [0], False))
        u = unit(t.reduce("sum", matrix * v, [1], False))
    size = t.reduce("sum", matrix * (outer := t.unsqueeze(u, 1) * v), [0, 1], False)
    # The kernel's gradient is not the true one: it scales each value's own, and mixes none.
    factor = 1 - outer * t.reduce("sum", matrix / size, [0, 1], False)
    y = with_gradient(t, moving, factor) / size
    return t.move(t.reshape(y, moved.shape), 0, options["dim"])


def _prelu(t: Tracer, op: Any, x: Symbol, slope: Any) -> Symbol:
    return functions.prelu(t, x, slope, -1 if op.attrs()["data_format"].endswith("C") else 1)


def _leaky_relu(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """Unlike the graph's, its gradient at 0 is 1."""
    return t.where(x >= 0, x, x * op.attrs()["negative_slope"])


def _maxout(t: Tracer, x: Symbol, groups: int, axis: int) -> Symbol:
    rows = t.move(x, axis, -1)
    rows = t.reshape(rows, (*rows.shape[:-1], -1, groups))
    return t.move(losses.picked(t, rows, functions.argmax(t, rows, -1)), -1, axis)


def _swiglu(t: Tracer, _: Any, gate: Symbol, x: Symbol | None) -> Symbol:
    gate, x = t.split(gate, -1, [gate.shape[-1] // 2] * 2) if x is None else (gate, x)
    return t.apply("silu", gate) * x


def _bilinear(t: Tracer, _: Any, a: Symbol, b: Symbol, weight: Any, bias: Any) -> Symbol:
    y = functions.einsum(t, "ni,oij,nj->no", (a, weight, b))
    return y if bias is None else y + bias


def _added_product(t: Tracer, x: Any, a: Any, b: Any, beta: float, alpha: float) -> Symbol:
    return functions.matmul(t, a, b) * alpha + x * beta


def _cross(t: Tracer, op: Any, a: Any, b: Any) -> Symbol:
    # An axis past any tensor's last stands for the first of length 3.
    axis = a.shape.index(3) if op.attrs()["axis"] >= a.ndim else op.attrs()["axis"]
    (a1, a2), (b1, b2) = ([t.take(x, np.roll(range(3), -n), axis) for n in (1, 2)] for x in (a, b))
    return a1 * b2 - a2 * b1


_SAME = "abs sign exp log sqrt rsqrt erf sin cos asin acos atan tanh relu relu6 sigmoid silu"
_RENAMED = {"swish": "silu", "hardswish": "hard_swish", "share_data": "stop_gradient"}
OPERATORS: dict[str, Handler] = {
    **(SHAPES | WINDOWS | INDEXING | REDUCING | RANDOM | LOSSES),
    **shared_operators(
        **USUAL_NAMES,
        subtract="subtract",
        multiply="multiply",
        divide="divide",
        elementwise_pow="power",
        equal="equal",
        not_equal="not_equal",
        less_than="less",
        less_equal="less_equal",
        greater_than="greater",
        greater_equal="greater_equal",
        bmm="matmul",
        mv="matmul",
    ),
    **{name: primitive(_RENAMED.get(name, name)) for name in (*_SAME.split(), *_RENAMED)},
    **dict.fromkeys(("assign", "assign_out"), lambda t, _, x, *__: x),
    "cast": lambda t, op, x: t.converted(x, op.result(0).dtype.name.lower()),
    "add": lambda t, _, a, b: a + b,
    "add_n": lambda t, _, xs: sum(xs[1:], xs[0]),
    "increment": lambda t, op, x: t.cast(x + op.attrs()["value"], dtype_of(op)),
    "scale": _scale,
    "pow": with_attributes(functions.power, "y"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "lerp": lambda t, _, a, b, share: a + share * (b - a),
    "clip": _clip,
    **{name: partial(_extreme, name == "maximum") for name in ("maximum", "minimum")},
    "fmax": lambda t, _, a, b: t.where((a >= b) + functions.is_nan(t, t.lift(b)), a, b),
    "fmin": lambda t, _, a, b: t.where((a <= b) + functions.is_nan(t, t.lift(b)), a, b),
    "round": lambda t, op, x: functions.rounded(t, x),
    "trunc": lambda t, _, x: t.where(x < 0, -functions.floor(t, -x), functions.floor(t, x)),
    "isclose": _is_close,
    "isnan": lambda t, _, x: functions.is_nan(t, x),
    "bitwise_and": lambda t, _, a, b: functions.bitwise(t, "multiply", a, b),
    "bitwise_or": lambda t, _, a, b: functions.bitwise(t, "add", a, b),
    "bitwise_not": lambda t, _, x: t.elementwise("equal", x, 0) if t.dtype(x) == "bool" else -1 - x,
    **dict.fromkeys(("logical_xor", "bitwise_xor"), _xor),
    **dict.fromkeys(("lgamma", "gammaln"), lambda t, _, x: special.log_gamma(t, x)),
    "digamma": lambda t, _, x: special.digamma(t, x),
    "logit": with_attributes(_logit, "eps"),
    "gelu": lambda t, op, x: t.apply("gelu", x, approximate=op.attrs()["approximate"]),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": with_attributes(functions.elu, "alpha"),
    "selu": with_attributes(functions.elu, "alpha", "scale"),
    "celu": with_attributes(lambda t, x, a: functions.elu(t, x, a, None, 1 / a), "alpha"),
    "softplus": with_attributes(functions.softplus, "beta", "threshold"),
    "logsigmoid": lambda t, _, x: -losses.softplus(t, -x),
    "hardsigmoid": with_attributes(functions.hard_sigmoid, "slope", "offset"),
    "hardtanh": with_attributes(partial(functions.clip, share=0), "t_min", "t_max"),
    "hardshrink": with_attributes(
        lambda t, x, edge: t.where(t.apply("abs", x) >= edge, x, 0.0), "threshold"
    ),
    "softshrink": with_attributes(
        lambda t, x, edge: x - functions.clip(t, x, -edge, edge, 1), "threshold"
    ),
    "thresholded_relu": with_attributes(
        lambda t, x, edge, value: t.where(x > edge, x, value), "threshold", "value"
    ),
    "softsign": lambda t, _, x: x / (1 + t.apply("abs", x)),
    "tanh_shrink": lambda t, _, x: x - t.apply("tanh", x),
    "stanh": with_attributes(lambda t, x, a, b: t.apply("tanh", x * a) * b, "scale_a", "scale_b"),
    "maxout": with_attributes(_maxout, "groups", "axis"),
    "swiglu": _swiglu,
    "softmax": with_attributes(functions.softmax, "axis"),
    "log_softmax": lambda t, op, x: functions.softmax(t, x, op.attrs()["axis"], "log_softmax"),
    "matmul": with_attributes(functions.matmul, "transpose_x", "transpose_y"),
    "linear_v2": lambda t, op, x, weight, bias: (
        functions.matmul(t, x, weight, False, op.attrs().get("transpose_weight", False)) + bias
    ),
    **dict.fromkeys(("addmm", "baddbmm"), with_attributes(_added_product, "beta", "alpha")),
    # Its other two results are lists for the backward pass, which the program unpacks.
    "einsum": lambda t, op, xs: [functions.einsum(t, op.attrs()["equation"], xs), (), ()],
    "bilinear": _bilinear,
    "cross": _cross,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    **dict.fromkeys(("group_norm", "instance_norm"), _group_norm),
    "spectral_norm": _spectral_norm,
    "rnn": recurrent_layers,
}
