"""PyTorch's operators, as the graph's.

Each function takes the tracer, a stand-in with the result's shape and type, and then the operator's
arguments in the order of its schema. An operator that works in place has its plain twin's entry.
One that has no entry, or whose function returns NotImplemented, is decomposed by PyTorch.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from crosstrain.graph import functions, indexing, losses, special, windows
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import stateful
from crosstrain.importers.operators import (
    USUAL_NAMES,
    Handler,
    from_inputs,
    registering,
    shared_operators,
)
from crosstrain.importers.tracer import Tracer, dtype_named

OPERATORS = shared_operators(
    **USUAL_NAMES,
    mul="multiply",
    pow="power",
    eq="equal",
    ne="not_equal",
    lt="less",
    le="less_equal",
    gt="greater",
    ge="greater_equal",
    bmm="matmul",
    permute="transpose",
    flip="flip",
    roll="roll",
    repeat="tile",
)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg", "lt", "le", "gt", "ge")
SHAPED_LIKE = {
    *("new_empty", "new_zeros", "new_ones", "new_full"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
"""The operators that take only a shape or a type from their first argument."""
FILLS: dict[str, Handler] = {
    **dict.fromkeys(("zeros", "empty"), lambda *_: 0),
    "ones": lambda *_: 1,
    "full": lambda _, value, *__: value,
}
"""The value with which each maker of tensors, and its `new_` and `_like` twins, fill one."""
NUMBERS: dict[str, Handler] = {
    **{name: lambda _, *xs, name=name: getattr(operator, name)(*xs) for name in _ARITHMETIC},
    "eq": lambda t, a, b: t.elementwise("equal", a, b),
    "sym_float": lambda t, x: t.cast(x, "float"),
}
"""Python's arithmetic on what `item()` gives."""
_for = registering(OPERATORS)


def _function(op: str, t: Tracer, _: Any, x: Any, *__: Any) -> Symbol:
    return t.apply(op, t.cast(x, "float"))


def _axes(x: Any, axes: Any) -> list[int]:
    return np.ravel(axes).tolist() if axes is not None and np.size(axes) else list(range(x.ndim))


def swap(t: Tracer, x: Any, a: int, b: int) -> Symbol:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return t.transpose(x, order)


def _extreme(t: Tracer, a: Any, b: Any, wins: Handler, loses: Handler) -> Symbol:
    """Equal values share the gradient."""
    return t.where(wins(a, b), a, t.where(loses(a, b), b, t.tagged("midpoint", (a + b) * 0.5)))


def clamp(t: Tracer, x: Symbol, low: Any, high: Any) -> Symbol:
    """The gradient on a bound differs between PyTorch's versions, so PyTorch is asked for it."""
    has_tensor = any(isinstance(each, Symbol | np.ndarray) for each in (low, high))
    with torch.enable_grad():
        zero = torch.zeros(1, requires_grad=True)
        (share,) = torch.autograd.grad(zero.clamp(torch.zeros(1) if has_tensor else 0), zero)
    return functions.clip(t, x, low, high, share.item())


def _scaled(x: Any, factor: float) -> Any:
    """With a factor of 0 PyTorch ignores the term, which may be uninitialised."""
    return x * factor if factor else np.zeros(()) if isinstance(x, Symbol) else np.zeros(x.shape)


_SAME = "abs sign exp log sqrt rsqrt erf sin cos asin acos atan tanh relu relu6 sigmoid silu"
_AS_PRIMITIVES = "mul div neg where eq ne lt le gt ge sum amax amin pow sqrt rsqrt exp log abs"
_RENAMED = {"neg": "negative", "hardswish": "hard_swish", "detach": "stop_gradient"}
_RENAMED |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan")}
for _name, _op in ({name: name for name in _SAME.split()} | _RENAMED).items():
    OPERATORS[_name] = partial(_function, _op)

# A key lists an operator's aliases.
_TABLE: dict[str, Handler] = {
    "to to_copy type_as prims.convert_element_type": lambda t, made, x, *_: t.converted(
        x, str(made.dtype)
    ),
    "expand expand_as broadcast_to": lambda t, made, x, *_: t.expand(x, made.shape),
    "matmul mm mv": from_inputs(functions.matmul),
    "dropout": lambda t, _, x, rate, train: stateful.dropout(t, t.lift(x), rate) if train else x,
    "add": lambda t, _, a, b, alpha: a + (b if alpha == 1 else b * alpha),
    "sub": lambda t, _, a, b, alpha: a - (b if alpha == 1 else b * alpha),
    "remainder": lambda t, _, a, b: t.elementwise("remainder", a, b),
    "trunc fix": lambda t, _, x: _truncated(t, x),
    "exp2": lambda t, _, x: t.apply("exp", x * math.log(2)),
    "erfc": lambda t, _, x: 1 - t.apply("erf", t.cast(x, "float")),
    "hypot": lambda t, _, a, b: t.apply("sqrt", t.lift(a * a + b * b)),
    "xor bitwise_xor": lambda t, _, a, b: t.cast(
        functions.bitwise(t, "add", a, b) - functions.bitwise(t, "multiply", a, b), t.dtype(a)
    ),
    "signbit prims.signbit": from_inputs(special.is_negative),
    "arctan2": from_inputs(special.atan2),
    "lgamma": from_inputs(special.log_gamma),
    "digamma": from_inputs(special.digamma),
    "prims.var": lambda t, _, x, axes, less: functions.variance(t, x, axes, False, less),
    "aminmax": lambda t, made, x, *given: [
        OPERATORS[e](t, made, x, *given) for e in ("amin", "amax")
    ],
    "rsub": lambda t, _, a, b, alpha: b - a * alpha,
    "addcmul": lambda t, _, a, b, c, value: a + b * c * value,
    "lerp": lambda t, _, a, b, share: a + (b - a) * share,
    "and bitwise_and": lambda t, _, a, b: functions.bitwise(t, "multiply", a, b),
    "or bitwise_or": lambda t, _, a, b: functions.bitwise(t, "add", a, b),
    "masked_fill": lambda t, _, x, mask, value: t.where(mask, value, x),
    "maximum max.other": lambda t, _, a, b: _extreme(t, a, b, operator.gt, operator.lt),
    "minimum min.other": lambda t, _, a, b: _extreme(t, a, b, operator.lt, operator.gt),
    "clamp clip": from_inputs(clamp),
    "clamp_min": lambda t, _, x, low: clamp(t, x, low, None),
    "clamp_max": lambda t, _, x, high: clamp(t, x, None, high),
    "gelu": lambda t, _, x, form: t.apply("gelu", x, approximate=form == "tanh"),
    "leaky_relu": lambda t, _, x, slope: t.apply("leaky_relu", x, slope=slope),
    "prelu": lambda t, _, x, slope: functions.prelu(t, x, slope, 1),
    "hardsigmoid": from_inputs(functions.hard_sigmoid),
    "elu": from_inputs(functions.elu),
    "celu": lambda t, _, x, alpha: functions.elu(t, x, alpha, inner=1 / alpha),
    "selu": from_inputs(functions.selu),
    "softplus": from_inputs(functions.softplus),
    "glu": from_inputs(functions.glu),
    "weight_norm": from_inputs(functions.weight_norm),
    "pixel_shuffle": from_inputs(windows.pixel_shuffle),
    "pixel_unshuffle": from_inputs(windows.pixel_unshuffle),
    "log_sigmoid": lambda t, _, x: -functions.softplus(t, -x),
    "softmax safe_softmax": lambda t, _, x, axis, *__: functions.softmax(t, x, axis),
    "log_softmax": lambda t, _, x, axis, *__: functions.softmax(t, x, axis, "log_softmax"),
    "transpose swapaxes swapdims": lambda t, _, x, a, b: swap(t, x, a, b),
    "t": lambda t, _, x: t.transpose(x, range(x.ndim)[::-1]),
    "mT": lambda t, _, x: swap(t, x, -2, -1),
    "numpy_T": lambda t, _, x: t.transpose(x, range(x.ndim)[::-1]),
    "movedim.int": lambda t, _, x, source, target: t.move(x, source, target),
    "cat concat concatenate": lambda t, _, xs, axis: t.concat(xs, axis),
    "stack": lambda t, _, xs, axis: t.stack(xs, axis),
    "slice": lambda t, _, x, axis, *bounds: t.slice(x, axis, slice(*bounds)),
    "narrow": lambda t, _, x, axis, start, n: t.slice(x, axis, slice(start, start + n or None)),
    "unbind": lambda t, _, x, axis: t.unbind(x, axis),
    "tile": lambda t, _, x, counts: windows.tile(t, x, [1] * (x.ndim - len(counts)) + counts),
    "einsum": lambda t, _, equation, xs, __: functions.einsum(t, equation, xs),
    "baddbmm": lambda t, _, c, a, b, beta, alpha: (
        functions.matmul(t, a, b) * alpha + _scaled(c, beta)
    ),
    "item local_scalar_dense": lambda t, _, x: t.apply("stop_gradient", t.reshape(x, ())),
    "scalar_tensor": lambda t, _, x, *__: t.cast(x, "float"),
    "broadcast_tensors": lambda t, made, xs: [t.expand(x, made[0].shape) for x in xs],
    "one_hot": lambda t, made, x, _: t.cast(functions.one_hot(t, x, made.shape[-1]), "int"),
    "logsumexp": lambda t, _, x, axes, keep: functions.logsumexp(t, x, _axes(x, axes), keep),
    "logaddexp": lambda t, _, a, b: a + losses.softplus(t, b - a),
    "count_nonzero": lambda t, made, x, axes: _reduction(
        "sum", t, made, t.cast(x, "bool"), axes, False
    ),
    "logical_xor": lambda t, _, a, b: functions.not_equal(t, t.cast(a, "bool"), t.cast(b, "bool")),
    "xlogy": from_inputs(losses.xlogy),
    "round.default": from_inputs(functions.rounded),
    "isnan": from_inputs(functions.is_nan),
    "nan_to_num": from_inputs(functions.nan_to_num),
    "outer": lambda t, _, a, b: t.unsqueeze(a, 1) * b,
    "prod.default": lambda t, _, x, __: functions.prod(t, x, range(x.ndim), False),
    "prod.dim_int": lambda t, _, x, axis, keep, __: functions.prod(t, x, [axis], keep),
    "dist": lambda t, _, a, b, order: functions.norm(t, (x := a - b), order, range(x.ndim), False),
    "norm.Scalar": lambda t, _, x, order: functions.norm(t, x, order, range(x.ndim), False),
    "pairwise_distance": lambda t, _, a, b, order, epsilon, keep: functions.norm(
        t, a - b + epsilon, order, [-1], keep
    ),
    "cdist": lambda t, _, a, b, order, __: functions.norm(
        t, t.unsqueeze(a, -2) - t.unsqueeze(b, -3), order, [-1], False
    ),
    "fill_diagonal": lambda t, _, x, value, __: t.where(np.eye(*x.shape) > 0, value, x),
}
OPERATORS |= {name: handler for names, handler in _TABLE.items() for name in names.split()}


@_for("contiguous", "clone", "alias", "lift_fresh_copy")
def _copy(t: Tracer, made: Any, x: Any, *_: Any) -> Any:
    return t.cast(x, dtype_named(str(made.dtype)))


@_for("view", "unsafe_view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
@_for("squeeze", "unsqueeze", "prims.squeeze", "prims.split_dim", "prims.collapse_view")
def _reshape(t: Tracer, made: Any, x: Any, *_: Any) -> Symbol:
    return t.reshape(x, made.shape)


@_for("bitwise_not")
def _invert(t: Tracer, made: Any, x: Symbol) -> Symbol:
    return t.elementwise("equal", x, 0) if made.dtype == torch.bool else -1 - x


@_for("chunk", "split", "split_with_sizes", "tensor_split", "unsafe_chunk", "unsafe_split")
def _split(t: Tracer, made: Any, x: Symbol, _: Any, axis: int) -> list[Symbol]:
    return t.split(x, axis, (each.shape[axis] for each in made))


@_for("div", "true_divide")
def _divide(t: Tracer, made: Any, a: Any, b: Any, rounding: str | None = None) -> Symbol:
    if rounding == "floor":
        return _floor_divide(t, made, a, b)
    y = t.elementwise("divide", a, b)
    return t.cast(_truncated(t, y), dtype_named(str(made.dtype))) if rounding else y


@_for("floor_divide")
def _floor_divide(t: Tracer, made: Any, a: Any, b: Any) -> Symbol:
    whole = t.elementwise("divide", a - t.elementwise("remainder", a, b), b)
    return t.cast(functions.rounded(t, whole), dtype_named(str(made.dtype)))


def _truncated(t: Tracer, x: Symbol) -> Symbol:
    return t.apply("sign", x) * functions.floor(t, t.apply("abs", x))


@_for("fmod")
def _signed_remainder(t: Tracer, made: Any, a: Any, b: Any) -> Symbol:
    return a - _divide(t, made, a, b, "trunc") * b


@_for("copy", "fill", "zero")
def _filled(t: Tracer, made: Any, _: Any, value: Any = 0, *__: Any) -> Symbol:
    return t.expand(t.lift(t.cast(value, dtype_named(str(made.dtype)))), made.shape)


@_for("prims.broadcast_in_dim")
def _broadcast(t: Tracer, made: Any, x: Symbol, shape: list[int], axes: list[int]) -> Symbol:
    lengths = dict(zip(axes, x.shape, strict=True))
    return t.expand(t.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


@_for("hardtanh")
def _hardtanh(t: Tracer, _: Any, x: Symbol, low: float, high: float) -> Symbol:
    if (low, high) == (0, 6):
        return t.apply("relu6", x)
    return t.where(x <= low, float(low), t.where(x >= high, float(high), x))


@_for("repeat_interleave.self_int")
def _repeat_each(t: Tracer, made: Any, x: Symbol, count: int, axis: int | None, _: Any) -> Symbol:
    x, axis = (t.reshape(x, (-1,)), 0) if axis is None else (x, axis)
    if t.follows_batch(x, axis):
        wide = t.unsqueeze(x, (axis := axis % x.ndim) + 1)
        return t.reshape(
            t.expand(wide, (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])), made.shape
        )
    return t.take(x, np.repeat(np.arange(x.shape[axis]), count), axis)


def _reduction(op: str, t: Tracer, _: Any, x: Symbol, *given: Any) -> Symbol:
    axes, keep = given[:2] if len(given) > 1 else (None, False)
    return t.reduce(op, x, _axes(x, axes), keep)


OPERATORS |= {name: partial(_reduction, name.removeprefix("a")) for name in ("sum", "mean", "amax")}
OPERATORS["amin"] = lambda t, made, x, *given: -_reduction("max", t, made, -x, *given)
OPERATORS |= {f"{name}.default": OPERATORS[f"a{name}"] for name in ("max", "min")}


@_for("nansum")
def _sum_of_numbers(t: Tracer, made: Any, x: Symbol, *given: Any) -> Symbol:
    return _reduction("sum", t, made, t.where(functions.is_nan(t, x), 0.0, x), *given)


@_for("nanmean")
def _mean_of_numbers(t: Tracer, made: Any, x: Symbol, *given: Any) -> Symbol:
    count = _reduction("sum", t, made, t.elementwise("equal", x, x), *given)
    return _sum_of_numbers(t, made, x, *given) / count


@_for("diff")
def _differences(t: Tracer, _: Any, x: Symbol, count: int, axis: int, *ends: Any) -> Symbol:
    x = t.concat([each for each in (ends[0], x, ends[1]) if each is not None], axis)
    for _ in range(count):
        x = t.slice(x, axis, slice(1, None)) - t.slice(x, axis, slice(-1))
    return x


@_for("argmax")
def _argmax(t: Tracer, made: Any, x: Symbol, axis: int | None, _: bool) -> Symbol:
    x = t.reshape(x, (-1,)) if axis is None else x
    return t.reshape(functions.argmax(t, x, axis or 0), made.shape)


OPERATORS["argmin"] = lambda t, made, x, *given: _argmax(t, made, -x, *given)


@_for("max.dim")
def _first_largest(t: Tracer, made: Any, x: Symbol, axis: int, _: bool) -> list[Symbol]:
    """Unlike `amax`, it gives a tie's whole gradient to the first."""
    index = functions.argmax(t, x, axis)
    largest = functions.at_argmax(t, x, index, axis)
    return [t.reshape(each, made[0].shape) for each in (largest, index)]


@_for("min.dim")
def _first_least(t: Tracer, made: Any, x: Symbol, *given: Any) -> list[Symbol]:
    largest, index = _first_largest(t, made, -x, *given)
    return [-largest, index]


def _spread(measure: Callable[..., Symbol], t: Tracer, _: Any, x: Symbol, *given: Any) -> Symbol:
    axes, correction, keep = given if len(given) == 3 else (None, *given, False)
    return measure(t, x, _axes(x, axes), bool(keep), 1 if correction is None else correction)


def _spread_and_mean(
    measure: Callable[..., Symbol], t: Tracer, made: Any, x: Symbol, axes: Any, *rest: Any
) -> list[Symbol]:
    spread = _spread(measure, t, made, x, axes, *rest)
    return [spread, t.reduce("mean", x, _axes(x, axes), rest[1])]


for _name, _measure in (("var", functions.variance), ("std", functions.deviation)):
    _for(_name)(partial(_spread, _measure))
    _for(f"{_name}_mean.correction", f"{_name}_mean.dim")(partial(_spread_and_mean, _measure))


@_for("linalg_vector_norm", "norm.ScalarOpt_dim")
def _norm(t: Tracer, _: Any, x: Symbol, order: Any, axes: Any, keep: bool, *__: Any) -> Symbol:
    return functions.norm(t, x, 2 if order is None else order, _axes(x, axes), keep)


@_for("cosine_similarity")
def _cosine(t: Tracer, _: Any, a: Any, b: Any, axis: int, epsilon: float) -> Symbol:
    def unit(x: Any) -> Symbol:
        length = functions.norm(t, t.expand(x, shape), 2, [axis], True)
        # PyTorch bounds the length outside its gradient.
        return x / (length + t.apply("stop_gradient", t.apply("relu", epsilon - length)))

    shape = np.broadcast_shapes(a.shape, b.shape)
    return t.reduce("sum", unit(a) * unit(b), [axis], False)


@_for("diagonal")
def _diagonal(t: Tracer, made: Any, x: Symbol, offset: int, first: int, second: int) -> Symbol:
    places = np.arange(made.shape[-1])
    if not offset and x.ndim == 2 and x.shape[0] == x.shape[1]:
        return functions.diagonal(t, x)
    indices = {first % x.ndim: places + max(-offset, 0), second % x.ndim: places + max(offset, 0)}
    return t.move(indexing.read(t, x, indices), 0, -1)


def _triangle(is_lower: bool, t: Tracer, _: Any, x: Symbol, offset: int) -> Symbol:
    lower = np.tri(x.shape[-2], x.shape[-1], offset - (not is_lower), dtype=bool)
    return t.cast(t.where(lower == is_lower, x, 0), t.dtype(x))


def _any(
    is_all: bool, t: Tracer, _: Any, x: Symbol, axes: Any = None, keep: bool = False
) -> Symbol:
    return functions.any_of(t, x, _axes(x, axes), keep, is_all)


OPERATORS |= {"tril": partial(_triangle, True), "triu": partial(_triangle, False)}
OPERATORS |= {"any": partial(_any, False), "all": partial(_any, True)}


@_for("linear")
def _linear(t: Tracer, made: Any, x: Any, weight: Any, bias: Any) -> Any:
    if not x.shape[-1]:
        return t.expand(t.lift(0.0 if bias is None else bias), made.shape)
    if weight.ndim == 1 or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    if x.ndim == 1:
        return t.select(_linear(t, made, t.unsqueeze(x, 0), weight, bias), 0, 0)
    if any(t.follows_batch(weight, axis) for axis in (0, 1)):
        y = functions.matmul(t, x, weight, transpose_b=True)
        return y if bias is None else y + bias
    return t.apply("linear", x, weight, *([] if bias is None else [bias]), weight_layout="OI")


@_for("addmm")
def _addmm(t: Tracer, _: Any, c: Any, a: Any, b: Any, beta: float, alpha: float) -> Symbol:
    if (beta, alpha, c.shape) == (1, 1, b.shape[1:]):
        t.own_axis(b, 1)
        return t.apply("linear", a, b, c, weight_layout="IO")
    return functions.matmul(t, a, b) * alpha + _scaled(c, beta)


@_for("channel_shuffle")
def _channel_shuffle(t: Tracer, _: Any, x: Symbol, groups: int) -> Symbol:
    return t.take(x, np.arange(x.shape[1]).reshape(groups, -1).T.ravel(), 1)


@_for("unfold")
def _unfold(t: Tracer, made: Any, x: Symbol, axis: int, size: int, step: int) -> Symbol:
    axis %= x.ndim
    index = np.arange(made.shape[axis])[:, None] * step + np.arange(size)
    return t.move(t.take(x, index, axis), axis + 1, -1)


@_for("pad")
def _pad(t: Tracer, _: Any, x: Symbol, widths: list[int], mode: str, value: Any) -> Symbol:
    pairs = np.reshape(widths + [0] * (2 * x.ndim - len(widths)), (-1, 2))[::-1].tolist()
    return windows.pad(t, x, pairs, windows.PAD_MODES[mode], value)


OPERATORS["constant_pad_nd"] = lambda t, _, x, widths, v: _pad(t, _, x, widths, "constant", v)
OPERATORS |= {f"prims.{name}": OPERATORS[name] for name in _AS_PRIMITIVES.split()}
OPERATORS |= {"prims.add": lambda t, _, a, b: a + b, "prims.sub": lambda t, _, a, b: a - b}
