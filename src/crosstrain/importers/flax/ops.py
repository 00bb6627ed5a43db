"""JAX's primitives, as the graph's operations. Each takes the tracer, the operation and its inputs.

Where a gradient is not defined, as at a tie or at 0, it is the one that JAX gives.
"""

import math
import string
from functools import partial
from inspect import unwrap
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, ordering, windows
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.flax.floats import is_float
from crosstrain.importers.flax.program import Op
from crosstrain.importers.operators import Handler, from_inputs, primitive, shared_operators
from crosstrain.importers.tracer import Tracer

_LEAST = float(np.finfo(np.float32).smallest_normal)


def _extreme(t: Tracer, op: Op, a: Any, b: Any) -> Symbol:
    is_beaten = b > a if op.name == "max" else b < a
    with t.tagging("halving"):
        y = t.where(is_beaten, b, a)
    is_lost = isinstance(b, Symbol) and is_float(op.outputs[0])
    # A NaN wins no comparison, and must not be lost.
    return t.where(functions.is_nan(t, b), b, y) if is_lost else y


def _abs(t: Tracer, x: Any) -> Symbol:
    return t.where(x >= 0, x, -x)


def _rem(t: Tracer, a: Any, b: Any) -> Symbol:
    """The result has the sign of `a`, as in C."""
    size = _abs(t, b) if isinstance(b, Symbol) else abs(b)
    rest = t.elementwise("remainder", _abs(t, t.lift(a)), size)
    return t.where(a < 0, -rest, rest)


def _div(t: Tracer, op: Op, a: Any, b: Any) -> Symbol:
    if is_float(op.outputs[0]):
        return t.elementwise("divide", a, b)
    # A float32 holds 24 bits, so a second quotient makes up for what the first one misses.
    whole, quotient = a - _rem(t, a, b), t.lift(0)
    for _ in range(2):
        with t.tagging("integer", False):
            part = functions.rounded(t, (whole - quotient * b) / b)
        quotient = quotient + t.cast(part, "int")
    return quotient


def _integer_pow(t: Tracer, op: Op, x: Symbol) -> Any:
    if is_float(op.outputs[0]):
        return functions.power(t, x, op.params["y"])
    return math.prod([x] * op.params["y"], start=np.ones((1,) * x.ndim, int))


def _round(t: Tracer, op: Op, x: Symbol) -> Symbol:
    if op.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return functions.rounded(t, x)
    return t.where(x < 0, -functions.floor(t, 0.5 - x), functions.floor(t, x + 0.5))


def _select(t: Tracer, _: Op, which: Any, first: Any, *others: Any) -> Symbol:
    for number, other in enumerate(others, 1):
        is_picked = which if t.dtype(which) == "bool" else t.elementwise("equal", which, number)
        first = t.where(is_picked, other, first)
    return first


def _convert(t: Tracer, op: Op, x: Symbol) -> Any:
    """The pass is recorded in float64, so a cast to that is one to the model's usual type."""
    name = op.outputs[0].dtype.name
    return t.cast(x, "float") if name == "float64" else t.converted(x, name)


def _xor(t: Tracer, _: Op, a: Any, b: Any) -> Symbol:
    if t.dtype(a) == "bool":
        return functions.not_equal(t, a, b)
    return a + b - t.elementwise("bitwise_and", a, b) * 2


_SHARED = "square log1p expm1 tan sinh cosh asinh acosh atanh atan2 floor ceil"
_SAME = "sign exp log sqrt rsqrt erf sin cos asin acos atan tanh stop_gradient"
ELEMENTWISE: dict[str, Handler] = {
    **shared_operators(
        **{name: name for name in _SHARED.split()},
        sub="subtract",
        mul="multiply",
        is_finite="isfinite",
        eq="equal",
        ne="not_equal",
        lt="less",
        le="less_equal",
        gt="greater",
        ge="greater_equal",
    ),
    **{name: primitive(name) for name in _SAME.split()},
    **dict.fromkeys(("add", "add_any"), lambda t, _, a, b: a + b),
    **dict.fromkeys(("copy", "name", "device_put", "sharding_constraint"), lambda t, _, x: x),
    **dict.fromkeys(("max", "min"), _extreme),
    "neg": primitive("negative"),
    "logistic": primitive("sigmoid"),
    "abs": from_inputs(_abs),
    "rem": from_inputs(_rem),
    "div": _div,
    "pow": lambda t, _, x, exponent: functions.power(t, x, exponent),
    "integer_pow": _integer_pow,
    "exp2": lambda t, _, x: t.apply("exp", x * math.log(2)),
    "cbrt": lambda t, _, x: t.apply("sign", x) * functions.power(t, _abs(t, x), 1 / 3),
    "erfc": lambda t, _, x: 1 - t.apply("erf", x),
    "round": _round,
    "clamp": lambda t, _, low, x, high: functions.clip(t, t.lift(x), low, high, 0),
    "select_n": _select,
    "convert_element_type": _convert,
    "and": lambda t, _, a, b: functions.bitwise(t, "multiply", a, b),
    "or": lambda t, _, a, b: functions.bitwise(t, "add", a, b),
    "not": lambda t, _, x: t.elementwise("equal", x, 0) if t.dtype(x) == "bool" else -1 - x,
    "xor": _xor,
}
"""These take inputs that are not yet broadcast."""


def _reshape(t: Tracer, op: Op, x: Symbol) -> Symbol:
    order = op.params.get("dimensions") if op.name == "reshape" else None
    return t.reshape(t.transpose(x, order) if order else x, op.outputs[0].shape)


def _concatenate(t: Tracer, op: Op, *xs: Any) -> Symbol:
    parts = [x for x in xs if all(x.shape)]
    return t.concat(parts, op.params["dimension"]) if len(parts) > 1 else parts[0]


def _slice(t: Tracer, op: Op, x: Any) -> Any:
    steps = op.params["strides"] or [1] * x.ndim
    bounds = zip(op.params["start_indices"], op.params["limit_indices"], steps, strict=True)
    for axis, each in enumerate(bounds):
        x = t.slice(x, axis, slice(*each))
    return x


def _pad(t: Tracer, op: Op, x: Any, value: Any) -> Symbol:
    def padded(x: Any, value: float) -> Symbol:
        for axis, (_, _, gap) in enumerate(op.params["padding_config"]):
            if gap:
                widths = [(0, gap * (n == axis + 1)) for n in range(x.ndim + 1)]
                spread = windows.pad(t, t.unsqueeze(x, axis + 1), widths, value=value)
                x = t.reshape(spread, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))
                x = t.slice(x, axis, slice(-gap))
        return windows.pad(t, x, [each[:2] for each in op.params["padding_config"]], value=value)

    x = t.cast(x, "int") if t.dtype(x) == "bool" else x
    if not isinstance(value, Symbol):
        return padded(x, float(value))
    inside = np.broadcast_to(1.0, x.shape)
    return t.where(padded(t.lift(inside), 0.0) > 0, padded(x, 0.0), value)


def _reduction(t: Tracer, op: Op, x: Symbol) -> Symbol:
    name, axes = op.name.removeprefix("reduce_"), op.params["axes"]
    if name in ("and", "or"):
        return functions.any_of(t, x, axes, False, name == "and")
    x = t.cast(x, "float")
    if name == "prod":
        return functions.prod(t, x, axes, False)
    return -t.reduce("max", -x, axes, False) if name == "min" else t.reduce(name, x, axes, False)


def _running(t: Tracer, op: Op, x: Symbol) -> Symbol:
    axis, reverse = op.params["axis"], op.params["reverse"]
    if op.name == "cumsum":
        return ordering.cumsum(t, x, axis, reverse=reverse)
    x = windows.flip(t, x, axis) if reverse else x
    if op.name in ("cummax", "cummin"):
        sign = 1 if op.name == "cummax" else -1
        y = ordering.cummax(t, x * sign, axis)[0] * sign
    else:
        y = (ordering.cumprod if op.name == "cumprod" else ordering.logcumsumexp)(t, x, axis)
    return windows.flip(t, y, axis) if reverse else y


def _sort(t: Tracer, op: Op, *xs: Any) -> list[Any]:
    """Stable sorts from the last key to the first give the order of all keys."""
    axis, ys = op.params["dimension"], list(xs)
    for number in reversed(range(op.params["num_keys"])):
        values, order = ordering.top_k(t, t.lift(ys[number]), None, axis, False)
        with t.tagging("inside"):
            ys = [
                values if n == number else indexing.take_along(t, y, order, axis)
                for n, y in enumerate(ys)
            ]
    return ys


def _top_k(t: Tracer, op: Op, x: Symbol) -> list[Symbol]:
    """Unlike a sort, this puts a negative zero below a positive one."""
    keys, axis = t.apply("stop_gradient", x), op.params["axis"]
    if t.dtype(x) == "float":
        keys = t.where(t.elementwise("equal", 1 / keys, -math.inf), -_LEAST, keys)
    order = ordering.top_k(t, keys, op.params["k"], axis, True)[1]
    with t.tagging("inside"):
        return [indexing.take_along(t, x, order, axis), order]


def equation_of(op: Op) -> str:
    """Write a `dot_general` as an einsum."""
    (summed_a, summed_b), (stack_a, stack_b) = op.params["dimension_numbers"]
    left = string.ascii_lowercase[: len(op.inputs[0].shape)]
    right = list(string.ascii_lowercase[::-1][: len(op.inputs[1].shape)])
    for own, other in zip((*summed_a, *stack_a), (*summed_b, *stack_b), strict=True):
        right[other] = left[own]
    free = (each for each in (*left, *right) if (each in left) != (each in right))
    return f"{left},{''.join(right)}->{''.join([*(left[n] for n in stack_a), *free])}"


def _dot(t: Tracer, op: Op, a: Any, b: Any) -> Symbol:
    (summed_a, summed_b), (stack, _) = op.params["dimension_numbers"]
    a, b = t.cast(a, "float"), t.cast(b, "float")
    free_a = [n for n in range(a.ndim) if n not in summed_a]
    free_b = [n for n in range(b.ndim) if n not in summed_b]
    if stack or not free_a or any(t.follows_batch(b, n) for n in range(b.ndim)):
        # `port` prints a product of matrices as one, since these letters would mean nothing.
        is_matmul = len(summed_a) == 1 and a.ndim == b.ndim == len(stack) + 2
        return (unwrap(functions.einsum) if is_matmul else functions.einsum)(
            t, equation_of(op), [a, b]
        )
    depth = math.prod(b.shape[n] for n in summed_b)
    rows = t.reshape(t.transpose(a, [*free_a, *summed_a]), [*(a.shape[n] for n in free_a), depth])
    matrix = t.reshape(t.transpose(b, [*summed_b, *free_b]), (depth, -1))
    return t.reshape(functions.matmul(t, rows, matrix), op.outputs[0].shape)


def _conv(t: Tracer, op: Op, x: Any, kernel: Any) -> Symbol:
    how, (of_x, of_kernel, of_y) = op.params, op.params["dimension_numbers"]
    if how["batch_group_count"] > 1:
        raise Unsupported("it has batch_group_count")
    strides, spreads, dilations = how["window_strides"], how["lhs_dilation"], how["rhs_dilation"]
    x, order = t.transpose(x, (of_x[0], *of_x[2:], of_x[1])), (of_y[0], *of_y[2:], of_y[1])
    kernel, pads = t.transpose(kernel, (*of_kernel[2:], of_kernel[1], of_kernel[0])), how["padding"]
    if set(spreads) == {1}:
        x = windows.pad(t, x, [(0, 0), *np.minimum(pads, 0).tolist(), (0, 0)])
        window = strides, np.maximum(pads, 0).ravel().tolist(), dilations
        y = windows.conv(t, x, kernel, None, ("NHWC", "HWIO"), *window)
    elif set(strides) == {1} and how["feature_group_count"] == 1:
        taps = range(x.ndim - 2)
        before = [(kernel.shape[n] - 1) * dilations[n] - pads[n][0] for n in taps]
        turned = t.transpose(windows.flip(t, kernel, taps), (-2, -1, *taps))
        area = [op.outputs[0].shape[axis] for axis in of_y[2:]]
        y = windows.conv_transposed(t, x, turned, "NHWC", spreads, before, area, dilations)
    else:
        raise Unsupported("it spreads its input, and has strides or groups as well")
    return t.transpose(y, np.argsort(order).tolist())


def _pool(t: Tracer, op: Op, x: Symbol) -> Symbol:
    how, name = op.params, op.name.removeprefix("reduce_window_")
    size, strides, pads = how["window_dimensions"], how["window_strides"], how["padding"]
    if {*how["base_dilation"], *how["window_dilation"]} != {1} or np.min(pads) < 0:
        raise Unsupported("it has a dilation, or crops")
    axes = [n for n in range(x.ndim) if (size[n], strides[n], *pads[n]) != (1, 1, 0, 0)]
    first, last = min(axes, default=1), max(axes, default=1)
    if x.ndim in (4, 5) and first > 0 and last < x.ndim - 1:
        first, last = 1, x.ndim - 2
    own, ends = slice(first, last + 1), (x.shape[:first], x.shape[last + 1 :])
    x = t.reshape(t.cast(x, "float"), (math.prod(ends[0]), *x.shape[own], math.prod(ends[1])))
    window = "NHWC", size[own], strides[own], tuple(np.ravel(pads[own]).tolist())
    if name == "sum":
        y = windows.pool(t, "avg_pool", x, *window, counts_padding=True) * float(math.prod(size))
    elif name == "max":
        y = windows.pool(t, "max_pool", x, *window)
    else:
        y = -windows.pool(t, "max_pool", -x, *window)
    return t.reshape(y, op.outputs[0].shape)


def _argmax(sign: int, t: Tracer, op: Op, x: Symbol) -> Symbol:
    return functions.argmax(t, x if sign > 0 else -t.cast(x, "float"), op.params["axes"][0])


PRIMITIVES: dict[str, Handler] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **{f"reduce_{name}": _reduction for name in ("sum", "max", "min", "prod", "and", "or")},
    **{f"cum{name}": _running for name in ("sum", "prod", "max", "min", "logsumexp")},
    **{f"reduce_window_{name}": _pool for name in ("sum", "max", "min")},
    "transpose": lambda t, op, x: t.transpose(x, op.params["permutation"]),
    "concatenate": _concatenate,
    "stack": lambda t, op, *xs: t.stack(xs, op.params["axis"]),
    "unstack": lambda t, op, x: t.unbind(x, op.params["axis"]),
    "split": lambda t, op, x: list(t.split(x, op.params["axis"], op.params["sizes"])),
    "tile": lambda t, op, x: windows.tile(t, x, op.params["reps"]),
    "rev": lambda t, op, x: windows.flip(t, x, op.params["dimensions"]),
    "slice": _slice,
    "pad": _pad,
    "argmax": partial(_argmax, 1),
    "argmin": partial(_argmax, -1),
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _conv,
}
