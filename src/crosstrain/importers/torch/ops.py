"""PyTorch's operators, as the graph's.

Each function takes the tracer, a stand-in with the result's shape and type, and then the operator's
arguments in the order of its schema. An operator that works in place has its plain twin's entry.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from crosstrain.graph import draws, functions, indexing, losses, ordering, windows
from crosstrain.graph.operations import Pads
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.graph.windows import both_sides
from crosstrain.importers import stateful
from crosstrain.importers.operators import USUAL_NAMES, Handler, from_inputs, shared_operators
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
NUMBERS: dict[str, Handler] = {
    **{name: lambda _, *xs, name=name: getattr(operator, name)(*xs) for name in _ARITHMETIC},
    "eq": lambda t, a, b: t.elementwise("equal", a, b),
    "sym_float": lambda t, x: t.cast(x, "float"),
}
"""Python's arithmetic on what `item()` gives."""
_LAYOUTS = ("NCHW", "OIHW")


def _for(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _function(op: str, t: Tracer, _: Any, x: Any, *__: Any) -> Symbol:
    return t.apply(op, t.cast(x, "float"))


def _axes(x: Any, axes: Any) -> list[int]:
    return np.ravel(axes).tolist() if axes is not None and np.size(axes) else list(range(x.ndim))


def _swap(t: Tracer, x: Any, a: int, b: int) -> Symbol:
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
_RENAMED = {"neg": "negative", "hardswish": "hard_swish", "detach": "stop_gradient"}
_RENAMED |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan")}
for _name, _op in ({name: name for name in _SAME.split()} | _RENAMED).items():
    OPERATORS[_name] = partial(_function, _op)

# A key lists an operator's aliases.
_TABLE: dict[str, Handler] = {
    "to to_copy type_as": lambda t, made, x, *_: t.converted(x, str(made.dtype)),
    "expand expand_as broadcast_to": lambda t, made, x, *_: t.expand(x, made.shape),
    "matmul mm": from_inputs(functions.matmul),
    "dropout": lambda t, _, x, rate, train: stateful.dropout(t, t.lift(x), rate) if train else x,
    "add": lambda t, _, a, b, alpha: a + (b if alpha == 1 else b * alpha),
    "sub": lambda t, _, a, b, alpha: a - (b if alpha == 1 else b * alpha),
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
    "softmax": lambda t, _, x, axis, *__: functions.softmax(t, x, axis),
    "log_softmax": lambda t, _, x, axis, *__: functions.softmax(t, x, axis, "log_softmax"),
    "transpose swapaxes swapdims": lambda t, _, x, a, b: _swap(t, x, a, b),
    "t": lambda t, _, x: _swap(t, x, 0, -1),
    "mT": lambda t, _, x: _swap(t, x, -2, -1),
    "numpy_T": lambda t, _, x: t.transpose(x, range(x.ndim)[::-1]),
    "movedim.int": lambda t, _, x, source, target: t.move(x, source, target),
    "cat concat concatenate": lambda t, _, xs, axis: t.concat(xs, axis),
    "stack": lambda t, _, xs, axis: t.stack(xs, axis),
    "slice": lambda t, _, x, axis, *bounds: t.slice(x, axis, slice(*bounds)),
    "narrow": lambda t, _, x, axis, start, n: t.slice(x, axis, slice(start, start + n or None)),
    "select": lambda t, _, x, axis, index: t.select(x, axis, index),
    "unbind": lambda t, _, x, axis: t.unbind(x, axis),
    "index_select": lambda t, _, x, axis, index: t.take(x, index, axis),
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
    "topk": lambda t, _, x, *options: ordering.top_k(t, x, *options[:3]),
    "xlogy": from_inputs(losses.xlogy),
    "round.default": from_inputs(functions.rounded),
    "isnan": from_inputs(functions.is_nan),
    "nan_to_num": from_inputs(functions.nan_to_num),
    "outer": lambda t, _, a, b: t.unsqueeze(a, 1) * b,
    "prod.default": lambda t, _, x, __: functions.prod(t, x, range(x.ndim), False),
    "prod.dim_int": lambda t, _, x, axis, keep, __: functions.prod(t, x, [axis], keep),
    "dist": lambda t, made, a, b, order: _norm(t, made, a - b, order, None, False),
    "norm.Scalar": lambda t, _, x, order: functions.norm(t, x, order, range(x.ndim), False),
    "pairwise_distance": lambda t, _, a, b, order, epsilon, keep: functions.norm(
        t, a - b + epsilon, order, [-1], keep
    ),
    "cdist": lambda t, _, a, b, order, __: functions.norm(
        t, t.unsqueeze(a, -2) - t.unsqueeze(b, -3), order, [-1], False
    ),
    "fill_diagonal": lambda t, _, x, value, __: t.where(np.eye(*x.shape) > 0, value, x),
    "layer_norm": lambda t, _, x, shape, *rest: functions.layer_norm(t, x, len(shape), *rest[:3]),
    "group_norm": lambda t, _, x, groups, *rest: functions.group_norm(t, x, groups, *rest[:3]),
}
OPERATORS |= {name: handler for names, handler in _TABLE.items() for name in names.split()}


@_for("contiguous", "clone", "alias", "lift_fresh_copy")
def _copy(t: Tracer, made: Any, x: Any, *_: Any) -> Any:
    return t.cast(x, dtype_named(str(made.dtype)))


@_for("view", "unsafe_view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
@_for("squeeze", "unsqueeze")
def _reshape(t: Tracer, made: Any, x: Any, *_: Any) -> Symbol:
    return t.reshape(x, made.shape)


@_for("bitwise_not")
def _invert(t: Tracer, made: Any, x: Symbol) -> Symbol:
    return t.elementwise("equal", x, 0) if made.dtype == torch.bool else -1 - x


@_for("chunk", "split", "split_with_sizes", "tensor_split", "unsafe_chunk")
def _split(t: Tracer, made: Any, x: Symbol, _: Any, axis: int) -> list[Symbol]:
    return t.split(x, axis, (each.shape[axis] for each in made))


@_for("div", "true_divide")
def _divide(t: Tracer, _: Any, a: Any, b: Any, rounding: str | None = None) -> Symbol:
    if rounding:
        raise Unsupported("it rounds")
    return t.elementwise("divide", a, b)


@_for("hardtanh")
def _hardtanh(t: Tracer, _: Any, x: Symbol, low: float, high: float) -> Symbol:
    if (low, high) == (0, 6):
        return t.apply("relu6", x)
    return t.where(x <= low, float(low), t.where(x >= high, float(high), x))


@_for("repeat_interleave.self_int")
def _repeat_each(t: Tracer, _: Any, x: Symbol, count: int, axis: int | None, __: Any) -> Symbol:
    x, axis = (t.reshape(x, (-1,)), 0) if axis is None else (x, axis)
    return t.take(x, np.repeat(np.arange(x.shape[axis]), count), axis)


@_for("index")
def _index(t: Tracer, _: Any, x: Any, indices: list[Any]) -> Symbol:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if [axis for axis, _ in given] == [0, 1] and _is_each_example(t, x, indices[0]):
        return _within_each_example(t, x, indices[1])
    if len(given) > 1 or t.dtype(given[0][1]) == "bool":
        raise Unsupported("it takes a mask, or more than one tensor of indices")
    return t.take(x, given[0][1], given[0][0], from_end=True)


def _is_each_example(t: Tracer, x: Any, index: Any) -> bool:
    if isinstance(index, Symbol) or not x.shape[0] == len(np.atleast_1d(index)) == t.batch:
        return False
    return np.array_equal(compact(index).ravel(), np.arange(t.batch))


def _within_each_example(t: Tracer, x: Any, index: Any) -> Symbol:
    """Compute `x[arange(batch), index]`, as masks are spread and last tokens are picked."""
    if isinstance(index, Symbol) and index.shape == (t.batch,):
        places = t.cast(t.tagged("from_end", index % x.shape[1]), "int")
        chosen = t.apply("one_hot", places, depth=x.shape[1]) > 0
        chosen = t.reshape(chosen, (*chosen.shape, *[1] * (x.ndim - 2)))
        return t.cast(t.reduce("sum", t.where(chosen, x, 0.0), [1], False), t.dtype(x))
    if isinstance(index, Symbol) or index.ndim < 2 or len(compact(index)) > 1:
        raise Unsupported("each example has indices of its own")
    return t.cast(t.take(t.cast(x, "float"), index[0], 1), t.dtype(x))


@_for("embedding")
def _embedding(t: Tracer, _: Any, table: Any, index: Any, *options: Any) -> Symbol:
    padding, by_frequency, _sparse = options
    if by_frequency:
        raise Unsupported("it scales its gradient by frequency")
    rows = t.take(table, index, 0)
    if padding < 0:
        return rows
    is_padding = t.unsqueeze(t.elementwise("equal", index, padding), -1)
    return t.where(is_padding, t.apply("stop_gradient", rows), rows)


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
    chosen = functions.one_hot(t, index, x.shape[axis])
    largest = t.reduce("sum", t.where(chosen, t.move(x, axis, -1), 0.0), [-1], False)
    return [t.reshape(each, made[0].shape) for each in (largest, index)]


@_for("min.dim")
def _first_least(t: Tracer, made: Any, x: Symbol, *given: Any) -> list[Symbol]:
    largest, index = _first_largest(t, made, -x, *given)
    return [-largest, index]


@_for("var")
def _variance(t: Tracer, _: Any, x: Symbol, *given: Any) -> Symbol:
    axes, correction, keep = given if len(given) == 3 else (None, *given, False)
    return functions.variance(
        t, x, _axes(x, axes), bool(keep), 1 if correction is None else correction
    )


@_for("std")
def _deviation(t: Tracer, *given: Any) -> Symbol:
    return t.tagged("deviation", t.apply("sqrt", _variance(t, *given)))


@_for("var_mean.correction", "var_mean.dim")
def _variance_and_mean(t: Tracer, made: Any, x: Symbol, axes: Any, *rest: Any) -> list[Symbol]:
    return [_variance(t, made, x, axes, *rest), t.reduce("mean", x, _axes(x, axes), rest[1])]


@_for("linalg_vector_norm", "norm.ScalarOpt_dim", "linalg_norm")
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


@_for("gather", "take_along_dim")
def _gather(t: Tracer, made: Any, x: Any, first: Any, second: Any, *_: Any) -> Symbol:
    axis, index = (first, second) if isinstance(first, int) else (second, first)
    for other, length in enumerate(made.shape):
        x = x if other == axis % x.ndim else t.slice(t.lift(x), other, slice(length))
    return indexing.take_along(t, x, index, axis)


@_for("scatter.value")
def _scatter(t: Tracer, _: Any, x: Any, axis: int, index: Any, value: float) -> Symbol:
    places = functions.one_hot(t, t.move(index, axis, -1), x.shape[axis])
    is_written = t.move(functions.any_of(t, places, [-2], False), -1, axis)
    if is_written.shape != x.shape:
        raise Unsupported("its indices cover only a part of the other axes")
    return t.where(is_written, value, x)


@_for("index_put")
def _masked_write(t: Tracer, _: Any, x: Any, indices: list[Any], value: Any, adds: bool) -> Symbol:
    is_number = math.prod(value.shape) == 1 and not adds
    if is_number and x.ndim == len(indices) == 2 and _is_each_example(t, x, indices[0]):
        return t.where(functions.one_hot(t, indices[1], x.shape[1]), value, x)
    if not is_number or len(indices) != 1 or t.dtype(indices[0]) != "bool":
        raise Unsupported("it writes anything but one number, under a mask or in each row")
    mask = t.reshape(indices[0], (*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)))
    return t.where(mask, value, x)


@_for("diagonal", "diag", "trace")
def _diagonal(t: Tracer, made: Any, x: Symbol, offset: int = 0, *axes: int) -> Symbol:
    if offset or (x.ndim > 2 and sorted(a % x.ndim for a in axes) != [x.ndim - 2, x.ndim - 1]):
        raise Unsupported("it is not the main diagonal of the last two axes")
    if x.ndim == 1:
        return t.where(np.eye(x.shape[0], dtype=bool), x, 0.0)
    values = functions.diagonal(t, x)
    return values if made.ndim else t.reduce("sum", values, [0], False)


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
def _linear(t: Tracer, _: Any, x: Any, weight: Any, bias: Any) -> Symbol:
    if x.ndim == 1:
        return t.select(_linear(t, _, t.unsqueeze(x, 0), weight, bias), 0, 0)
    return t.apply("linear", x, weight, *([] if bias is None else [bias]), weight_layout="OI")


@_for("addmm")
def _addmm(t: Tracer, _: Any, c: Any, a: Any, b: Any, beta: float, alpha: float) -> Symbol:
    if (beta, alpha, c.shape) == (1, 1, b.shape[1:]):
        t.own_axis(b, 1)
        return t.apply("linear", a, b, c, weight_layout="IO")
    return functions.matmul(t, a, b) * alpha + _scaled(c, beta)


@_for("conv1d", "conv2d")
def _conv(t: Tracer, _: Any, x: Any, kernel: Any, bias: Any, strides: Any, *rest: Any) -> Symbol:
    padding, dilations, _groups = rest
    pads: Pads = both_sides(0 if isinstance(padding, str) else padding)
    if padding == "same":
        spans = (np.array(windows.pair(kernel.shape[2:])) - 1) * windows.pair(dilations)
        pads = spans[0] // 2, spans[0] - spans[0] // 2, spans[1] // 2, spans[1] - spans[1] // 2
    return windows.conv(t, x, kernel, bias, _LAYOUTS, strides, pads, dilations)


@_for("conv_transpose2d")
def _conv_transposed(t: Tracer, made: Any, x: Any, kernel: Any, bias: Any, *rest: Any) -> Symbol:
    strides, padding, _, groups, dilations = rest
    if groups > 1:
        raise Unsupported("it has groups")
    window = strides, windows.pair(padding), made.shape[2:], dilations
    y = windows.conv_transposed(t, x, kernel, "NCHW", *window)
    return y if bias is None else t.apply("bias_add", y, bias, axis=1)


def _pool(op: Any, t: Tracer, made: Any, x: Symbol, size: Any, strides: Any, *rest: Any) -> Symbol:
    padding, *options = rest
    if x.ndim == 3:
        window = [1, *size], [1, *(strides or size)], [0, *padding]
        return t.select(_pool(op, t, made, t.unsqueeze(x, 2), *window, *options), 2, 0)
    if op == "max_pool":
        dilations, rounds_up = options
        is_plain, counts_padding = max(dilations) == 1, False
    else:
        rounds_up, counts_padding, *divisor = options
        is_plain = not any(divisor)
    if not is_plain:
        raise Unsupported("it has a dilation, or a divisor of its own")
    how = {"rounds_up": rounds_up, "counts_padding": counts_padding}
    return windows.pool(t, op, x, "NCHW", size, strides or size, both_sides(padding), **how)


def _adaptive(op: Any, t: Tracer, _: Any, x: Symbol, sizes: Sequence[int]) -> Any:
    y = windows.adaptive_pool(t, op, x, dict(zip(range(-len(sizes), 0), sizes, strict=True)))
    return y if op == "mean" else [y, None]


for _rank in ("1d", "2d"):
    OPERATORS |= {f"{op}{_rank}": partial(_pool, op) for op in ("max_pool", "avg_pool")}
    OPERATORS[f"adaptive_avg_pool{_rank}"] = partial(_adaptive, "mean")
    OPERATORS[f"adaptive_max_pool{_rank}"] = partial(_adaptive, "max")


def _resize(op: Any, t: Tracer, made: Any, x: Symbol, _: Any, *options: Any) -> Symbol:
    """Resizing is linear, so what PyTorch makes of an identity is its matrix."""
    (*flags, scales), matrices = options, {}
    for axis in (2, 3):
        # An image of one row would take another path, so each line of the identity is a square.
        lines = torch.eye(x.shape[axis], dtype=torch.float64)[:, None, :, None]
        images = lines.expand(-1, 1, -1, x.shape[axis]).contiguous()
        size = None if scales else [made.shape[axis]] * 2
        resized = op(images, size, *flags, scales and [scales[axis - 2]] * 2)
        matrices[axis] = resized[:, 0, :, 0].T.numpy()
    return windows.resize(t, x, re.sub(r"_?upsample_|2d|\.vec", "", op.__name__), matrices)


for _kind in ("nearest2d", "bilinear2d", "bicubic2d"):
    _own = f"upsample_{_kind}"
    _other = "_upsample_nearest_exact2d" if _kind == "nearest2d" else f"_{_own}_aa"
    for _name in (_own, _other):
        OPERATORS[f"{_name.lstrip('_')}.vec"] = partial(_resize, getattr(torch.ops.aten, _name).vec)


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


@_for("batch_norm")
def _batch_norm(t: Tracer, _: Any, x: Symbol, weight: Any, bias: Any, *rest: Any) -> Symbol:
    mean, variance, training, momentum, epsilon, _cudnn = rest
    if mean is None and all(length % t.batch for length in x.shape):
        # It is over a weight, as in weight standardisation.
        y = t.move(functions.layer_norm(t, t.move(x, 1, 0), x.ndim - 1, None, None, epsilon), 0, 1)
        y = y if weight is None else y * functions.along(t, weight, x, 1)
        return y if bias is None else y + functions.along(t, bias, x, 1)
    kept = 1 - momentum if training else None
    return stateful.batch_norm(t, x, (weight, bias), (mean, variance), 1, epsilon, kept, True)


@_for("instance_norm")
def _instance_norm(t: Tracer, _: Any, x: Symbol, weight: Any, bias: Any, *rest: Any) -> Symbol:
    if rest[0] is not None:
        raise Unsupported("it keeps running statistics")
    return functions.group_norm(t, x, x.shape[1], weight, bias, rest[4])


@_for("rms_norm")
def _rms_norm(t: Tracer, _: Any, x: Symbol, shape: list[int], weight: Any, epsilon: Any) -> Symbol:
    if epsilon is None:
        raise Unsupported("its epsilon follows the precision; give it `eps`")
    return functions.rms_norm(t, x, len(shape), weight, epsilon)


@_for("scaled_dot_product_attention")
def _attention(t: Tracer, _: Any, query: Any, key: Any, value: Any, *rest: Any) -> Symbol:
    mask, rate, is_causal, scale, shares_heads = rest
    if shares_heads:
        heads = np.repeat(np.arange(key.shape[-3]), query.shape[-3] // key.shape[-3])
        key, value = (t.take(each, heads, -3) for each in (key, value))
    mask = np.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else mask
    return stateful.attention(t, (query, key, value), mask, scale or query.shape[-1] ** -0.5, rate)


@_for("feature_dropout")
def _channel_dropout(t: Tracer, _: Any, x: Symbol, rate: float, training: bool) -> Symbol:
    return stateful.dropout(t, x, rate, (*x.shape[:2], *[1] * (x.ndim - 2))) if training else x


@_for("bernoulli")
def _bernoulli(t: Tracer, made: Any, x: Any, chance: Any = None, *_: Any) -> Symbol:
    chance = x if chance is None else chance
    if isinstance(chance, Symbol) or np.ptp(chance):
        raise Unsupported("its probability is not one number")
    return t.cast(draws.is_below(t.draw(made.shape), float(np.max(chance))), "float")


@_for("rand", "rand_like")
def _uniform(t: Tracer, made: Any, *_: Any) -> Symbol:
    return draws.as_uniform(t.draw(made.shape))


OPERATORS["uniform"] = lambda t, made, _, low, high, __: _uniform(t, made) * (high - low) + low
