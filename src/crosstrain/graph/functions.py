"""Activations, norms and products, in terms of simpler operations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstrain.graph.high_level import operation
from crosstrain.graph.symbols import ACROSS_BATCH, Symbol, Unsupported, Writer, idiom


@operation
def clip(t: Writer, x: Symbol, low: Any, high: Any, share: float) -> Symbol:
    """A value that is on a bound keeps this `share` of its gradient: all, half or none."""
    with t.tagging("inclusive", share == 0), t.tagging("halving", share == 0.5):
        x = x if low is None else t.where(x < low, low, x)
        return x if high is None else t.where(x > high, high, x)


@idiom
def floor(t: Writer, x: Symbol) -> Symbol:
    return t.apply("stop_gradient", x - x % 1.0)


@idiom
def not_equal(t: Writer, a: Any, b: Any) -> Symbol:
    return t.elementwise("equal", t.elementwise("equal", a, b), 0)


@idiom
def logical(t: Writer, op: str, a: Any, b: Any) -> Symbol:
    """`op` is `multiply` for "and", and `add` for "or"."""
    # The symbol comes first, as with Python's operators.
    operands = (a, b) if isinstance(a, Symbol) else (b, a)
    truths = (x if t.is_binary(x) else t.cast(x, "bool") for x in operands)
    return t.cast(t.elementwise(op, *truths), "bool")


def bitwise(t: Writer, op: str, a: Any, b: Any) -> Symbol:
    if t.is_binary(a) and t.is_binary(b):
        return logical(t, op, a, b)
    a, b = t.cast(a, "int"), t.cast(b, "int")
    both = t.elementwise("bitwise_and", a, b)
    return both if op == "multiply" else a - both + b


@idiom
def power(t: Writer, x: Any, exponent: Any, positive_base: bool = False) -> Symbol:
    """With `positive_base`, only a positive x gives the exponent a gradient."""
    if isinstance(exponent, Symbol) or np.size(exponent) != 1:
        with t.tagging("power"), t.tagging("positive_base", positive_base):
            return t.apply("exp", exponent * t.apply("log", t.cast(x, "float")))
    exponent = float(np.asarray(exponent).item())
    return x * x if exponent == 2 else t.apply("power", t.cast(x, "float"), exponent=exponent)


@idiom
def log1p(t: Writer, x: Symbol) -> Symbol:
    return t.tagged("log1p", t.apply("log", t.cast(x, "float") + 1))


@idiom
def expm1(t: Writer, x: Symbol) -> Symbol:
    return t.tagged("expm1", t.apply("exp", t.cast(x, "float")) - 1)


@operation
def prod(t: Writer, x: Symbol, axes: Sequence[int], keep: bool) -> Symbol:
    """Multiply halves, which keeps the gradient exact where a factor is 0."""
    own = [t.own_axis(x, axis) for axis in axes]
    for axis in own:
        while (length := x.shape[axis]) > 1:
            half = length // 2
            a, b, odd = (t.slice(x, axis, slice(n * half, (n + 1) * half)) for n in range(3))
            x = t.concat([a * b, odd], axis) if length % 2 else a * b
    return x if keep else t.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in own])


@operation
def hard_sigmoid(t: Writer, x: Symbol, slope: float = 1 / 6, offset: float = 0.5) -> Symbol:
    return t.apply("relu6", x * (6 * slope) + 6 * offset) / 6


@operation
def elu(t: Writer, x: Symbol, alpha: float = 1.0, scale: Any = None, inner: float = 1.0) -> Symbol:
    """`scale` multiplies the result, and `inner` the exponent."""
    is_linear = x > 0
    # The branch that is not taken must not overflow, or its gradient would not be a number.
    curved = expm1(t, t.where(x > 0, 0.0, x) * inner)
    y = t.where(is_linear, x, curved * alpha)
    return y if scale is None else y * scale


@operation
def selu(t: Writer, x: Symbol) -> Symbol:
    return elu(t, x, 1.6732632423543772, 1.0507009873554805)


@operation
def softplus(t: Writer, x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    is_linear = x * beta > threshold
    curved = log1p(t, t.apply("exp", t.where(is_linear, 0.0, x) * beta)) / beta
    return t.where(is_linear, x, curved)


@operation
def mish(t: Writer, x: Symbol) -> Symbol:
    return x * t.apply("tanh", softplus(t, x))


@operation
def prelu(t: Writer, x: Symbol, weight: Any, axis: int) -> Symbol:
    return t.where(x > 0, x, x * along(t, weight, x, axis))


@operation
def glu(t: Writer, x: Symbol, axis: int) -> Symbol:
    value, gate = t.split(x, axis, [x.shape[axis] // 2] * 2)
    return value * t.apply("sigmoid", gate)


@idiom
def softmax(t: Writer, x: Symbol, axis: int, op: str = "softmax") -> Symbol:
    with t.mixing(t.follows_batch(x, axis)):
        return t.move(t.apply(op, t.move(x, axis % x.ndim, -1)), -1, axis)


@idiom
def argmax(t: Writer, x: Symbol, axis: int) -> Symbol:
    with t.mixing(t.follows_batch(x, axis)):
        return t.apply("argmax", t.cast(x, "float"), axis=int(axis) % x.ndim)


@idiom
def one_hot(t: Writer, index: Any, depth: int) -> Symbol:
    """Give booleans, with a new last axis."""
    if depth % t.batch == 0 or not isinstance(index, Symbol):
        return t.elementwise("equal", t.unsqueeze(index, -1), np.arange(depth))
    return t.apply("one_hot", t.cast(index, "int"), depth=int(depth)) > 0


def diagonal(t: Writer, x: Symbol) -> Symbol:
    """Take the diagonal of the last two axes, which have one length."""
    if x.shape[-2] != x.shape[-1]:
        raise Unsupported("its matrix is not square")
    return t.reduce("sum", t.where(np.eye(x.shape[-1], dtype=bool), x, 0.0), [-1], False)


@idiom
def any_of(t: Writer, x: Symbol, axes: Sequence[int], keep: bool, is_all: bool = False) -> Symbol:
    truths = t.elementwise("equal", x, 0) if is_all else t.cast(x, "bool")
    count = t.reduce("sum", truths, axes, keep)
    return count < 0.5 if is_all else count > 0.5


@idiom
def is_nan(t: Writer, x: Symbol) -> Symbol:
    return not_equal(t, x, x)


def nan_to_num(t: Writer, x: Symbol, *given: float | None) -> Symbol:
    """`given` replace NaN, infinity and its negative. They default to 0 and a float32's ends."""
    largest = float(np.finfo(np.float32).max)
    pairs = zip(given, (0.0, largest, -largest), strict=True)
    nan, high, low = (default if own is None else own for own, default in pairs)
    bounded = t.where(x >= math.inf, high, t.where(x <= -math.inf, low, x))
    return t.where(is_nan(t, x), nan, bounded)


@idiom
def rounded(t: Writer, x: Symbol) -> Symbol:
    """Round a half to the even number."""
    low = floor(t, x)
    is_up = t.where(t.elementwise("equal", x - low, 0.5), low % 2.0, t.cast(x - low > 0.5, "float"))
    return low + is_up


@idiom
def logsumexp(t: Writer, x: Symbol, axes: Sequence[int], keep: bool) -> Symbol:
    largest = t.reduce("max", t.apply("stop_gradient", x), axes, True)
    largest = t.where(t.apply("abs", largest) < math.inf, largest, 0.0)
    total = t.apply("log", t.reduce("sum", t.apply("exp", x - largest), axes, True)) + largest
    return total if keep else t.reduce("sum", total, axes, False)


@idiom
def norm(t: Writer, x: Symbol, order: float, axes: Sequence[int], keep: bool) -> Symbol:
    """The norm of zeros has a gradient of zero."""
    if order == 0:
        return t.reduce("sum", not_equal(t, x, 0), axes, keep)
    if abs(order) == math.inf:
        sign = math.copysign(1, order)
        return t.reduce("max", t.apply("abs", x) * sign, axes, keep) * sign
    if order < 1:
        is_zero = t.elementwise("equal", x, 0)
        powers = power(t, t.where(is_zero, 1.0, t.apply("abs", x)), order)
        total = t.reduce(
            "sum", t.where(is_zero, 0.0 if order > 0 else math.inf, powers), axes, keep
        )
        return power(t, total, 1 / order)
    sizes = x * x if order == 2 else t.apply("abs", x)
    total = t.reduce("sum", sizes if order in (1, 2) else power(t, sizes, order), axes, keep)
    if order == 1:
        return total
    safe = t.where(total > 0, total, 1.0)
    return (t.apply("sqrt", safe) if order == 2 else power(t, safe, 1 / order)) * (total > 0)


def along(t: Writer, vector: Any, x: Any, axis: int) -> Symbol:
    return t.reshape(vector, (-1, *[1] * (x.ndim - axis % x.ndim - 1)))


@operation
def variance(t: Writer, x: Symbol, axes: Sequence[int], keep: bool, correction: float) -> Symbol:
    centred, count = x - t.reduce("mean", x, axes, True), t.count(x, axes)
    return t.reduce("sum", centred * centred, axes, keep) / (count - correction)


@idiom
def deviation(t: Writer, x: Symbol, axes: Sequence[int], keep: bool, correction: float) -> Symbol:
    """The standard deviation of equal values has a gradient of zero."""
    return t.tagged("deviation", t.apply("sqrt", variance(t, x, axes, keep, correction)))


@idiom
def layer_norm(t: Writer, x: Symbol, count: int, weight: Any, bias: Any, epsilon: float) -> Symbol:
    """Normalise over the last `count` axes."""
    length = math.prod(x.shape[t.own_axis(x, axis)] for axis in range(-count, 0))
    flat = t.reshape(x, (*x.shape[:-count], length))
    weight, bias = (t.reshape(each, (length,)) for each in affine_of(weight, bias, length))
    return t.reshape(t.apply("layer_norm", flat, weight, bias, epsilon=epsilon), x.shape)


@operation
def group_norm(
    t: Writer, x: Symbol, groups: int, weight: Any, bias: Any, epsilon: float, axis: int = 1
) -> Symbol:
    """Normalise groups of channels, which lie along `axis`."""
    x = t.move(x, axis, 1)
    grouped = t.reshape(x, (x.shape[0], groups, -1))
    y = t.reshape(layer_norm(t, grouped, 1, None, None, epsilon), x.shape)
    y = y if weight is None else y * along(t, weight, x, 1)
    return t.move(y if bias is None else y + along(t, bias, x, 1), 1, axis)


@operation
def rms_norm(t: Writer, x: Symbol, count: int, weight: Any, epsilon: float) -> Symbol:
    """Normalise over the last `count` axes."""
    y = x * t.apply("rsqrt", t.reduce("mean", x * x, range(-count, 0), True) + epsilon)
    return y if weight is None else y * weight


@operation
def weight_norm(t: Writer, direction: Symbol, length: Symbol, axis: int) -> Symbol:
    others = [each for each in range(direction.ndim) if each != axis]
    squares = t.reduce("sum", direction * direction, others, True)
    return direction * (length * t.apply("rsqrt", squares))


def affine_of(weight: Any, bias: Any, length: int) -> tuple[Any, Any]:
    return np.ones(length) if weight is None else weight, np.zeros(length) if bias is None else bias


@idiom
def matmul(
    t: Writer, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Symbol:
    if b.ndim == 1:
        return t.select(matmul(t, a, t.unsqueeze(b, 1), transpose_a), -1, 0)
    if a.ndim == 1:
        return t.select(matmul(t, t.unsqueeze(a, 0), b, False, transpose_b), -2, 0)
    sums_examples = t.follows_batch(a, -2 if transpose_a else -1)
    if b.ndim == 2 and not transpose_a and all(length % t.batch for length in b.shape):
        return t.apply("linear", a, b, weight_layout="OI" if transpose_b else "IO")
    with t.mixing(sums_examples):
        y = t.apply("matmul", a, b, transpose_a=bool(transpose_a), transpose_b=bool(transpose_b))
    if sum(length % t.batch == 0 for length in y.shape) > 1 and not t.may_cross:
        raise Unsupported(ACROSS_BATCH)
    return y


@idiom
def einsum(t: Writer, equation: str, operands: Sequence[Any]) -> Symbol:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    spare = [letter for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" if letter not in equation]
    terms, longest = [], ""
    for term, x in zip(given.split(","), operands, strict=True):
        dots = "".join(spare[: x.ndim - len(term) + 3])[::-1] if "..." in term else ""
        terms.append((term.replace("...", dots), x))
        longest = max(longest, dots, key=len)
    if any(len(set(term)) < len(term) for term, _ in terms):
        raise Unsupported("it takes a diagonal")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    (letters, y), wanted = terms.pop(0), wanted.replace("...", longest)
    while terms:
        other = terms.pop(0)
        letters, y = _contract(t, (letters, y), other, wanted + "".join(each for each, _ in terms))
    letters, y = _summed(t, letters, y, wanted)
    return t.transpose(y, [letters.index(letter) for letter in wanted])


def _summed(t: Writer, letters: str, x: Any, needed: str) -> tuple[str, Any]:
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    kept = "".join(letter for letter in letters if letter in needed)
    return kept, t.reduce("sum", t.lift(x), axes, False) if axes else x


def _contract(t: Writer, a: tuple[str, Any], b: tuple[str, Any], needed: str) -> tuple[str, Symbol]:
    (left, x), (right, y) = _summed(t, *a, needed + b[0]), _summed(t, *b, needed + a[0])
    lengths = dict(zip(left + right, (*x.shape, *y.shape), strict=True))
    stack = [c for c in left if c in right and c in needed]
    inner = [c for c in left if c in right and c not in needed]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(letters: str, value: Any, down: list[str], across: list[str]) -> Symbol:
        moved = t.transpose(value, [letters.index(c) for c in (*stack, *down, *across)])
        sides = (math.prod(lengths[c] for c in side) for side in (down, across))
        return t.reshape(moved, (*(value.shape[letters.index(c)] for c in stack), *sides))

    product = matmul(t, matrices(left, x, rows, inner), matrices(right, y, inner, columns))
    shape = (*product.shape[:-2], *(lengths[c] for c in (*rows, *columns)))
    return "".join((*stack, *rows, *columns)), t.reshape(product, shape)


@idiom
def at_argmax(t: Writer, x: Symbol, index: Symbol, axis: int) -> Symbol:
    """Pick the largest values along an axis by their indices, so that no tie shares a gradient."""
    chosen = one_hot(t, index, x.shape[axis])
    return t.reduce("sum", t.where(chosen, t.move(x, axis, -1), 0.0), [-1], False)
