"""JAX's operations, called as Flax's layers call them. Images are N×H×W×C."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from crosstrain.backends import lstm, operations
from crosstrain.backends.api import Value
from crosstrain.backends.operations import Forward, Step, delegating, reduction, with_open_length
from crosstrain.graph.operations import DType, Pads, Pair, Shape, edges_of


@delegating(jnp, "sign exp expm1 log log1p sqrt sin cos tanh maximum where argmax cumsum")
@delegating(lax, "stop_gradient rsqrt erf asin acos atan")
@delegating(jax.nn, "relu relu6 sigmoid silu gelu hard_swish softmax log_softmax")
class Operations(operations.Operations):
    """`leaky_relu` keeps its default form, since JAX's has a gradient of 1 at 0."""

    sum = reduction(jnp.sum, "keepdims")
    max = reduction(jnp.max, "keepdims")
    mean = reduction(jnp.mean, "keepdims")
    fuses = True
    flash_kernel = "cuDNN's flash attention"

    @property
    def tuned_kernels(self) -> dict[str, str]:
        notes = {"max_pool": "max-pools by comparisons", "lstm": lstm.DESCRIPTION}
        return notes if self.spec.is_tuned_on_cpu else {}

    @property
    def precision(self) -> Any:
        # On a recent GPU its default is TF32.
        is_full = self.spec.precision in ("float32", "float64")
        return lax.Precision.HIGHEST if is_full else lax.Precision.DEFAULT

    def constant(self, value: Any, shape: Shape, dtype: DType) -> Value:
        return jnp.asarray(np.asarray(value, self.dtype(dtype)))

    def batch_range(self, x: Value) -> Value:
        return jnp.arange(x.shape[0], dtype=self.dtype("int"))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x.astype(self.dtype(dtype))

    def cast_like(self, x: Value, other: Value) -> Value:
        return x.astype(other.dtype)

    def abs(self, x: Value) -> Value:
        # JAX's own has a gradient of 1 at 0.
        return x * jnp.sign(x)

    def one_hot(self, x: Value, depth: int) -> Value:
        return jax.nn.one_hot(x, depth, dtype=self.spec.dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x.reshape(with_open_length(shape))

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        return x.transpose(order)

    def concat(self, *xs: Value, axis: int) -> Value:
        return jnp.concatenate(xs, axis)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        return list(lax.split(x, lengths, axis))

    def pad(self, x: Value, widths: tuple[Pair, ...], value: float = 0.0) -> Value:
        return jnp.pad(x, widths, constant_values=value)

    def take(self, x: Value, index: Value, axis: int) -> Value:
        return jnp.take(x, index, axis, mode="clip")

    def take_along(self, x: Value, index: Value) -> Value:
        return jnp.take_along_axis(x, index[..., None], -1, mode="clip")[..., 0]

    def segment_sum(self, x: Value, index: Value, count: int) -> Value:
        return jax.ops.segment_sum(x, index, count)

    def gather(self, x: Value, index: Value) -> Value:
        return jax.vmap(lambda table, own: self.take(table, own, 0))(x, index)

    def scatter_add(self, x: Value, rows: Value, index: Value) -> Value:
        return jax.vmap(lambda table, own, places: table.at[places].add(own))(x, rows, index)

    def arg_top_k(self, x: Value, count: int | None) -> Value:
        # Unlike `lax.top_k`, this takes the two zeros to be equal.
        return jnp.argsort(x, stable=True, descending=True)[..., :count].astype(self.dtype("int"))

    def scan(
        self, step: Step, state: list[Value], rows: list[Value], reverse: bool
    ) -> tuple[list[Value], list[Value]]:
        return lax.scan(step, state, rows, reverse=reverse)

    def matmul(
        self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        if a.ndim < b.ndim:
            # Left to itself, XLA would transpose the stack into one matrix, and the result back.
            a = jnp.broadcast_to(a, (*b.shape[:-2], *a.shape[-2:]))
        if self.spec.is_tuned_on_cpu and a.dtype == jnp.bfloat16 and min(a.ndim, b.ndim) > 1:
            return _narrow_product(a, b)
        return jnp.matmul(a, b, precision=self.precision)

    def with_gradient(self, forward: Forward, *xs: Value) -> list[Value]:
        def recorded(*xs: Value) -> tuple[list[Value], Any]:
            ys, backward = forward(*xs)
            # JAX must be shown the arrays that the closure holds.
            traced = jax.make_jaxpr(backward)(*ys)
            return ys, Partial(partial(jax.core.eval_jaxpr, traced.jaxpr), traced.consts)

        function = jax.custom_vjp(lambda *xs: forward(*xs)[0])
        function.defvjp(recorded, lambda backward, dys: tuple(backward(*dys)))
        return function(*xs)

    def conv2d(
        self,
        x: Value,
        kernel: Value,
        *bias: Value,
        strides: Pair,
        pads: Pads,
        dilations: Pair,
        groups: int,
        layout: str,
        kernel_layout: str,
    ) -> Value:
        y = lax.conv_general_dilated(
            x,
            kernel,
            strides,
            edges_of(pads)[1:-1],
            rhs_dilation=dilations,
            dimension_numbers=(layout, kernel_layout, layout),
            feature_group_count=groups,
            precision=self.precision,
        )
        return self.bias_add(y, bias[0], layout.index("C")) if bias else y

    conv3d = conv2d

    def max_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        if self._pools_by_comparisons:
            return super().max_pool3d(x, size, strides, pads, layout)
        return _pooled(x, -np.inf, lax.max, size, strides, pads)

    def avg_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        return self.avg_pool(x, size, strides, pads, layout)

    @property
    def _pools_by_comparisons(self) -> bool:
        # The kernel's gradient is a scatter. That is slow on a CPU, and on a GPU when it must
        # repeat its bits.
        return self.spec.is_tuned_on_cpu or (self.spec.device == "gpu" and self.spec.deterministic)

    def max_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        if not self._pools_by_comparisons:
            return _pooled(x, -np.inf, lax.max, size, strides, pads)
        # Across comes first, so that a tie goes to the first in row order.
        x = _largest_along(self.pad(x, edges_of(pads), -np.inf), 2, size[1], strides[1])
        return _largest_along(x, 1, size[0], strides[0])

    def avg_pool(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        inside = jnp.ones((1, *x.shape[1:-1], 1), x.dtype)
        sums, counts = (_pooled(each, 0.0, lax.add, size, strides, pads) for each in (x, inside))
        return sums / counts

    def flash_attention(
        self, query: Value, key: Value, value: Value, scale: float, causal: bool
    ) -> Value:
        turned = (x.swapaxes(1, 2) for x in (query, key, value))
        how = {"scale": scale, "is_causal": causal, "implementation": "cudnn"}
        return jax.nn.dot_product_attention(*turned, **how).swapaxes(1, 2)

    def bias_add(self, x: Value, bias: Value, axis: int) -> Value:
        # XLA would add up a 16-bit bias's gradient in 16 bits, which loses most of it.
        y = super().bias_add(self.cast(x, "float"), self.cast(bias, "float"), axis)
        return self.cast_like(y, x)


def _summed_in_float32(a: Value, b: Value) -> Value:
    """Only a product that is asked for a float32 result uses the processor's 16-bit units."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(a.dtype)


def _narrow_product(a: Value, b: Value) -> Value:
    """JAX's own gradient would multiply in float32."""
    product = jax.custom_vjp(_summed_in_float32)
    product.defvjp(
        lambda a, b: (_summed_in_float32(a, b), (a, b)),
        lambda kept, dy: (_summed_in_float32(dy, kept[1].mT), _summed_in_float32(kept[0].mT, dy)),
    )
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return product(*(jnp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)))


def _pooled(x: Value, start: float, join: Any, size: Shape, strides: Shape, pads: Pads) -> Value:
    window, steps = (1, *size, 1), (1, *strides, 1)
    return lax.reduce_window(x, np.array(start, x.dtype), join, window, steps, edges_of(pads))


def _largest_along(x: Value, axis: int, size: int, stride: int) -> Value:
    """The axis is dealt out into `stride` phases, since a strided slice has a slow gradient."""
    count = (x.shape[axis] - size) // stride + 1
    missing = (count + (size - 1) // stride) * stride - x.shape[axis]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, missing * (a == axis), 0) for a in range(x.ndim)])
    dealt = x.reshape(*x.shape[:axis], -1, stride, *x.shape[axis + 1 :])
    phases = [each.squeeze(axis + 1) for each in lax.split(dealt, (1,) * stride, axis + 1)]
    best, *rivals = (
        lax.slice_in_dim(phases[tap % stride], tap // stride, tap // stride + count, axis=axis)
        for tap in range(size)
    )
    for rival in rivals:
        best = jnp.where((rival > best) | jnp.isnan(rival), rival, best)
    return best
