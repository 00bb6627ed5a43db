"""What each operation computes. A backend's `ops.py` subclasses this.

It supplies the primitives. Each composite has its default form here, in primitives, and a backend
overrides those for which its framework has a kernel.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import numpy as np

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import DType, Pads, Shape, order_of

Primitive = Callable[..., Value]
Step = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]
"""From a loop's state and a row of each sequence, to its next state and its outputs."""
Backward = Callable[..., list[Value]]
"""From the gradient of each result to that of each argument."""
Forward = Callable[..., tuple[list[Value], Backward]]
Subclass = TypeVar("Subclass", bound="type[Operations]")


class Shares(NamedTuple):
    """The parts of a batch that a process holds, and how to add to them those of other workers."""

    presence: Sequence[Value]
    """For each part 1, or 0 if its row only stands in for an empty share."""
    total: Value
    all_reduce: Callable[[list[Value]], list[Value]]


def with_open_length(shape: Shape) -> list[int]:
    """A graph marks a multiple of the batch's size as negative, and a framework works out a -1."""
    return [max(length, -1) for length in shape]


def causal_bias(queries: int, keys: int) -> np.ndarray:
    return np.where(np.tri(queries, keys, dtype=bool), 0, -np.inf)


def delegating(module: ModuleType, names: str) -> Callable[[Subclass], Subclass]:
    """Give a backend the operations that a framework's module has under the same names."""

    def decorate(subclass: Subclass) -> Subclass:
        for name in names.split():
            setattr(subclass, name, staticmethod(getattr(module, name)))
        return subclass

    return decorate


def reduction(function: Primitive, keyword: str) -> Primitive:
    """Make a method of a framework's reduction, which calls `keep` by this keyword."""

    def method(self: "Operations", x: Value, axes: tuple[int, ...], keep: bool = False) -> Value:
        return function(x, axes, **{keyword: keep})

    return method


class Operations:
    # The arguments of these are in graph/operations.py.
    constant: Primitive
    cast: Primitive
    stop_gradient: Primitive
    abs: Primitive
    sign: Primitive
    exp: Primitive
    expm1: Primitive
    log: Primitive
    log1p: Primitive
    sqrt: Primitive
    rsqrt: Primitive
    erf: Primitive
    sin: Primitive
    cos: Primitive
    asin: Primitive
    acos: Primitive
    atan: Primitive
    tanh: Primitive
    maximum: Primitive
    where: Primitive
    sum: Primitive
    max: Primitive
    argmax: Primitive
    one_hot: Primitive
    reshape: Primitive
    transpose: Primitive
    concat: Primitive
    split: Primitive
    pad: Primitive
    take: Primitive
    take_along: Primitive
    """Pick one value from each row of the last axis. Only default forms use it."""
    segment_sum: Primitive
    gather: Primitive
    """From B tables of N rows, and B×M indices, B×M rows."""
    scatter_add: Primitive
    """Add B×M rows to B tables, at B×M indices."""
    cumsum: Primitive
    arg_top_k: Primitive
    """The indices of the last axis's `count` largest values, or of all. Ties keep their order."""
    conv3d: Primitive
    flipped: Primitive
    """Reverse the second axis. Only recurrent kernels use it."""
    stack: Primitive
    unstack: Primitive
    """These two are along the first axis. Only the default form of `scan` uses them."""
    matmul: Primitive
    conv2d: Primitive
    max_pool: Primitive
    """Padding never wins, and a tie's gradient goes to the first element in row order."""
    avg_pool: Primitive
    """Padding does not count."""
    cast_like: Primitive
    """Give the first argument the type of the second. Only default forms use it."""
    with_gradient: Callable[..., list[Value]]
    """Call a `Forward` on the further arguments. Only gradients that are written out use it."""
    max_of_runs: Primitive
    """Compare runs of `count` rows. A tie's gradient goes to the first. Only slabs need it."""
    kernel_planes: Primitive
    """Take a kernel to the Fourier domain, with no gradient. Only slabs need it."""
    convolve_planes: Primitive
    """Convolve a map with a kernel, which is also given as planes. Only slabs need it."""
    flash_attention: Primitive
    in_place: tuple[str, ...] = ()
    """The operations that take `reuse=True`, and may then write over their first input."""
    fuses = False
    """Whether a compiler makes one loop of several elementwise operations."""
    flash_kernel: str | None = None
    """The name of the kernel behind `flash_attention`, in a backend that has that method."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec = spec

    @property
    def tuned_kernels(self) -> dict[str, str]:
        """For each operation that `tuned` computes in a way of its own, say how."""
        return {}

    def has_kernel(self, node: Node, graph: Graph) -> bool:
        """Say whether a high-level node stays whole. Autocast needs the default forms."""
        # A loop stays in float32 anyway, so an LSTM loses little by doing so as a whole.
        stays_wide = node.op == "lstm" and self.spec.is_tuned_on_cpu
        return (stays_wide or not self.spec.is_mixed) and hasattr(self, node.op)

    def dtype(self, name: DType) -> str:
        return {"float": self.spec.dtype, "int": "int64"}.get(name, name)

    # Primitives that every framework spells as Python does.

    negative = staticmethod(operator.neg)
    add = staticmethod(operator.add)
    subtract = staticmethod(operator.sub)
    multiply = staticmethod(operator.mul)
    divide = staticmethod(operator.truediv)
    remainder = staticmethod(operator.mod)
    pow = staticmethod(operator.pow)
    bitwise_and = staticmethod(operator.and_)
    equal = staticmethod(operator.eq)
    less = staticmethod(operator.lt)
    less_equal = staticmethod(operator.le)

    def identity(self, x: Value) -> Value:
        return x

    def power(self, x: Value, exponent: float) -> Value:
        # Some frameworks give the gradient of 0 ** 0 as 0 times an infinity.
        return x**exponent if exponent else self.where(x == 0, self.stop_gradient(x) + 1, x) ** 0.0

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return x[(*[slice(None)] * axis, slice(start, stop, step))]

    # Composites.

    def arange(self, length: int) -> Value:
        return self.constant(np.arange(length), (length,), "int")

    def batch_range(self, x: Value) -> Value:
        return self.arange(x.shape[0])

    def batch_size(self, x: Value) -> Value:
        return self.sum(self.cast(self.batch_range(x), "float") * 0 + 1, (0,))

    def batch_sum(self, x: Value, axes: tuple[int, ...], keep: bool = False) -> Value:
        """Sum over axes that include the batch's. A `Program` adds up the shares' sums."""
        # One axis at a time, as in `channel_sums`.
        for axis in reversed(axes):
            x = self.sum(x, (axis,), keep)
        return x

    def unsqueeze(self, x: Value, axis: int) -> Value:
        """Add an axis where `reshape` cannot, since two lengths follow the batch's size."""
        return x[(*[slice(None)] * axis, None)]

    def scan(
        self, step: Step, state: list[Value], rows: list[Value], reverse: bool
    ) -> tuple[list[Value], list[Value]]:
        """Give the last state, and each output with its steps stacked."""
        outputs, order = [], -1 if reverse else 1
        for row in list(zip(*map(self.unstack, rows), strict=True))[::order]:
            state, made = step(state, list(row))
            outputs.append(made)
        return state, [self.stack(list(each)) for each in zip(*outputs[::order], strict=True)]

    def max_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        return self._in_two_passes(self.max_pool, x, size, strides, pads, layout)

    def avg_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        return self._in_two_passes(self.avg_pool, x, size, strides, pads, layout)

    def _in_two_passes(
        self, pool: Primitive, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str
    ) -> Value:
        """Pool each slice, and then along the depth, so that a tie still goes to the first."""
        at, flat = layout.index("D"), layout.replace("D", "")
        before, after = (-1, *x.shape[1 : at + 1]), tuple(x.shape[at + 3 :])
        slices = self.reshape(x, (-1, *[1] * (at - 1), *x.shape[at + 1 :]))
        x = pool(slices, size[1:], strides[1:], pads[2:], flat)
        area = tuple(x.shape[at : at + 2])
        columns = self.reshape(x, (*before, math.prod(area), *after))
        x = pool(columns, (size[0], 1), (strides[0], 1), (*pads[:2], 0, 0), flat)
        return self.reshape(x, (-1, *x.shape[1 : at + 1], *area, *after))

    def relu(self, x: Value) -> Value:
        # A maximum would not do: its gradient at 0 differs between frameworks.
        return x * self.cast_like(x > 0, x)

    def relu6(self, x: Value) -> Value:
        return self.relu(x) * self.cast_like(x < 6, x) + self.cast_like(x >= 6, x) * 6

    def leaky_relu(self, x: Value, slope: float) -> Value:
        return self.where(x > 0, x, x * slope)

    def sigmoid(self, x: Value) -> Value:
        return self.tanh(x * 0.5) * 0.5 + 0.5

    def silu(self, x: Value) -> Value:
        return x * self.sigmoid(x)

    def gelu(self, x: Value, approximate: bool) -> Value:
        if approximate:
            return x * 0.5 * (self.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
        return x * 0.5 * (self.erf(x * math.sqrt(0.5)) + 1)

    def hard_swish(self, x: Value) -> Value:
        return x * self.relu6(x + 3) * (1 / 6)

    def dropout(self, x: Value, mask: Value, rate: float) -> Value:
        return x * (self.cast_like(mask, x) * (1 / (1 - rate)))

    def straight_through(self, x: Value, factor: Value) -> Value:
        """Multiply by 0 or 1, and pass the gradient back unchanged."""
        return x - self.stop_gradient(x * (1 - factor))

    def mean(self, x: Value, axes: tuple[int, ...], keep: bool = False) -> Value:
        return self.sum(x, axes, keep) * (1 / math.prod(x.shape[axis] for axis in axes))

    def accumulate(self, total: Value, x: Value, factor: float = 1.0) -> Value:
        """Add a multiple to a gradient, which it may write over."""
        return total + x * factor

    def sum_of_squares(self, x: Value) -> Value:
        return self.sum(x * x, tuple(range(len(x.shape))))

    def log_softmax(self, x: Value) -> Value:
        last = (len(x.shape) - 1,)
        shifted = x - self.max(self.stop_gradient(x), last, True)
        return shifted - self.log(self.sum(self.exp(shifted), last, True))

    def softmax(self, x: Value) -> Value:
        return self.exp(self.log_softmax(x))

    def cross_entropy(self, logits: Value, labels: Value, smoothing: float) -> Value:
        classes = logits.shape[-1]
        if len(labels.shape) > 1:
            # One-hot rows for each token would take as much memory as the logits.
            logs = self.log_softmax(logits)
            picked = self.take_along(logs, labels)
            spread = self.mean(logs, (len(labels.shape),)) * smoothing if smoothing else 0
            return -(picked * (1 - smoothing) + spread)
        targets = self.one_hot(labels, classes)
        if smoothing:
            targets = targets * (1 - smoothing) + smoothing / classes
        return -self.sum(targets * self.log_softmax(logits), (len(labels.shape),))

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        *bias: Value,
        scale: float,
        causal: bool = False,
    ) -> Value:
        """The bias is in float32 in every precision. A row that it wholly hides gives zeros."""
        shapes = (x.shape for x in (query, key, value, *bias))
        if self.fused_attention(*shapes) and "float32" not in str(query.dtype):
            return self.flash_attention(query, key, value, scale, causal)
        if self.spec.is_mixed:
            # The product could overflow before it is scaled.
            scores = self.cast(self.matmul(query * scale, key, transpose_b=True), "float")
        else:
            scores = self.matmul(query, key, transpose_b=True) * scale
        if causal:
            scores = scores + self.causal_mask(*scores.shape[-2:])
        if not bias:
            return self.matmul(self.cast_like(self.softmax(scores), value), value)
        largest = self.max(self.stop_gradient(bias[0]), (len(bias[0].shape) - 1,), True)
        sees = largest != -math.inf
        shares = self.softmax(scores + self.where(sees, bias[0], self.cast_like(sees, largest)))
        return self.matmul(self.cast_like(shares, value), value) * self.cast_like(sees, value)

    def causal_mask(self, queries: int, keys: int) -> Value:
        return self.constant(causal_bias(queries, keys), (queries, keys), "float")

    def fused_attention(self, *shapes: Shape, causal: bool = False) -> str | None:
        """Name the kernel that `attention` calls for arguments of these shapes, if it is one."""
        # Flash attention takes bfloat16 on a GPU, with no bias, and its gradient's bits vary.
        is_free = self.spec.device == "gpu" and not self.spec.deterministic
        if not (self.flash_kernel and is_free and self.spec.precision == "mixed_bfloat16"):
            return None
        query = tuple(shapes[0])
        is_plain = len(query) == 4 and list(map(tuple, shapes)) == [query] * 3
        fills_tiles = is_plain and query[2] % 2 == 0 and query[3] in range(8, 129, 8)
        return self.flash_kernel if fills_tiles else None

    def bias_add(self, x: Value, bias: Value, axis: int) -> Value:
        return x + self._along(bias, x, axis)

    def linear(self, x: Value, weight: Value, *bias: Value, weight_layout: str) -> Value:
        y = self.matmul(x, weight, transpose_b=weight_layout == "OI")
        return self.bias_add(y, bias[0], len(x.shape) - 1) if bias else y

    def flatten(self, x: Value, layout: str) -> Value:
        """In the order of channel, row and column."""
        x = x if layout == "NCHW" else self.transpose(x, order_of(layout, "NCHW"))
        return self.reshape(x, (-1, math.prod(x.shape[1:])))

    def global_avg_pool(self, x: Value, layout: str) -> Value:
        return self.mean(x, order_of(layout, "HW"))

    def layer_norm(self, x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
        wide, last = self.cast_like(x, weight), (len(x.shape) - 1,)
        centred = wide - self.mean(wide, last, True)
        y = centred * self.rsqrt(self.mean(centred * centred, last, True) + epsilon)
        return self.cast_like(y * weight + bias, x)

    def batch_norm(
        self, x: Value, weight: Value, bias: Value, *statistics: Value, axis: int, epsilon: float
    ) -> Value:
        mean, variance = statistics
        centred = self.cast_like(x, weight) - self._along(mean, x, axis)
        scale = self._along(weight * self.rsqrt(variance + epsilon), x, axis)
        return self.cast_like(self.bias_add(centred * scale, bias, axis), x)

    def batch_norm_training(
        self,
        x: Value,
        weight: Value,
        bias: Value,
        *stored: Value,
        axis: int,
        epsilon: float,
        momentum: float,
        unbiased: bool = False,
    ) -> tuple[Value, ...]:
        y, *seen = self.normalize_batch(x, weight, bias, axis, epsilon)
        count = self.size(x) / x.shape[axis] if unbiased else None
        return y, *self.moved(stored, seen, momentum, count)

    # The parts of a batch norm in training.

    def size(self, x: Value) -> Value:
        return math.prod(x.shape)

    def moved(
        self, stored: Sequence[Value], seen: Sequence[Value], momentum: float, count: Value = None
    ) -> list[Value]:
        """Move the running statistics. With a channel's `count`, the variance is unbiased."""
        mean, variance = map(self.stop_gradient, seen)
        if count is not None:
            # A single value's variance stays 0.
            variance = variance * (count / (count - 1 + 1e-30))
        pairs = zip(stored, (mean, variance), strict=True)
        return [old * momentum + new * (1 - momentum) for old, new in pairs]

    def normalize_batch(
        self, x: Value, weight: Value, bias: Value, axis: int, epsilon: float
    ) -> tuple[Value, Value, Value]:
        """Return the normalised batch, its mean and its biased variance."""
        alone = Shares([1.0], math.prod(x.shape) // x.shape[axis], lambda values: values)
        (y,), mean, variance = self.normalize_shares([x], weight, bias, alone, axis, epsilon)
        return y, mean, variance

    def normalize_shares(
        self, xs: list[Value], weight: Value, bias: Value, shares: Shares, axis: int, epsilon: float
    ) -> tuple[list[Value], Value, Value]:
        """Normalise a batch in parts, where `shares.total` counts a channel's values in all."""

        def mean_of(parts: list[Value]) -> Value:
            return shares.all_reduce([self.channel_sums(parts, shares, axis)])[0] / shares.total

        wide = [self.cast_like(x, weight) for x in xs]
        mean = mean_of(wide)
        centred = [x - self._along(mean, x, axis) for x in wide]
        variance = mean_of([x * x for x in centred])
        scale = self._along(weight * self.rsqrt(variance + epsilon), xs[0], axis)
        ys = [self.cast_like(self.bias_add(x * scale, bias, axis), xs[0]) for x in centred]
        return ys, mean, variance

    def square(self, x: Value) -> Value:
        return x * x

    def affine(self, x: Value, scale: Value, shift: Value, axis: int) -> Value:
        """Scale and shift each channel. The scale may be None."""
        return self.bias_add(x if scale is None else x * self._along(scale, x, axis), shift, axis)

    def two_scaled(
        self, x: Value, x_scale: Value, y: Value, y_scale: Value, shift: Value, axis: int
    ) -> Value:
        """Add two maps, each scaled by channel, and a shift. It may write over `y`."""
        return x * self._along(x_scale, x, axis) + self.affine(y, y_scale, shift, axis)

    def channel_sums(self, parts: list[Value], shares: Shares, axis: int) -> Value:
        sums = []
        for x, present in zip(parts, shares.presence, strict=True):
            # One axis at a time: over three at once, TensorFlow's rounding error reaches 1e-4.
            for other in (*[0] * axis, *[1] * (len(x.shape) - axis - 1)):
                x = self.sum(x, (other,))
            sums.append(x * present)
        return sum(sums[1:], sums[0])

    def _along(self, vector: Value, x: Value, axis: int) -> Value:
        after = len(x.shape) - axis - 1
        return self.reshape(vector, (-1, *[1] * after)) if after else vector
