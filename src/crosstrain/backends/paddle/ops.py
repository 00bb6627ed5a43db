"""Paddle's operations, called as its layers call them. Images are N×C×H×W."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.nn import functional

from crosstrain.backends import operations
from crosstrain.backends.api import Value
from crosstrain.backends.operations import delegating, reduction, with_open_length
from crosstrain.graph.operations import DType, Pads, Pair, Shape

LARGEST_EPSILON = 1e-3
"""The kernels of norms refuse a larger one."""


@delegating(paddle, "abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh maximum where argmax")
@delegating(paddle, "asin acos atan cumsum stack")
@delegating(functional, "relu relu6 sigmoid silu gelu softmax")
class Operations(operations.Operations):
    """Two composites keep their default forms on purpose.

    Paddle's `log_softmax` clips at -64, which would cap a loss, and its `leaky_relu` has a gradient
    of 1 at 0.
    """

    sum = reduction(paddle.sum, "keepdim")
    max = reduction(paddle.amax, "keepdim")
    mean = reduction(paddle.mean, "keepdim")
    hard_swish = staticmethod(functional.hardswish)
    flash_kernel = "scaled_dot_product_attention"

    def constant(self, value: Any, shape: Shape, dtype: DType) -> Value:
        values = np.asarray(value, self.dtype(dtype))
        if paddle.in_dynamic_mode() or (is_finite := np.isfinite(values)).all():
            return paddle.to_tensor(values)
        # Paddle cannot load a program that holds an infinity or a NaN, so it divides by 0.
        above = np.nan_to_num(values, posinf=1, neginf=-1)
        return paddle.to_tensor(above) / paddle.to_tensor(is_finite.astype(values.dtype))

    def batch_range(self, x: Value) -> Value:
        return paddle.arange(
            len(x) if paddle.in_dynamic_mode() else paddle.shape(x)[0], dtype="int64"
        )

    def cast(self, x: Value, dtype: DType) -> Value:
        # Paddle would pass a gradient back through integers.
        return (x if "float" in dtype else x.detach()).astype(self.dtype(dtype))

    def cast_like(self, x: Value, other: Value) -> Value:
        return x if x.dtype == other.dtype else x.astype(other.dtype)

    def stop_gradient(self, x: Value) -> Value:
        return x.detach()

    def one_hot(self, x: Value, depth: int) -> Value:
        return functional.one_hot(x, depth).astype(self.spec.dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x.reshape(with_open_length(shape))

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        return x.transpose(order)

    def concat(self, *xs: Value, axis: int) -> Value:
        return paddle.concat(xs, axis)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        return paddle.split(x, list(lengths), axis)

    def pad(self, x: Value, widths: tuple[Pair, ...], value: float = 0.0) -> Value:
        if x.dtype == paddle.bool:  # It has no kernel for these.
            return self.pad(x.astype("int32"), widths, value).astype(x.dtype)
        return _C_ops.pad(x, [width for both in widths for width in both], value)

    def take(self, x: Value, index: Value, axis: int) -> Value:
        taken = self._gathered(x, index.reshape([-1]), axis)
        return taken.reshape([*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])

    def take_along(self, x: Value, index: Value) -> Value:
        return paddle.take_along_axis(x, index.unsqueeze(-1), -1, broadcast=False).squeeze(-1)

    def segment_sum(self, x: Value, index: Value, count: int) -> Value:
        return paddle.index_add(paddle.zeros([count, *x.shape[1:]], x.dtype), index, 0, x)

    def gather(self, x: Value, index: Value) -> Value:
        rows = self._gathered(x.flatten(0, 1), self._in_all_tables(x, index), 0)
        return rows.reshape([*lengths_of(index), x.shape[2]])

    def scatter_add(self, x: Value, rows: Value, index: Value) -> Value:
        if self.needs_fixed_order:
            flat = x.flatten(0, 1), self._in_all_tables(x, index)
            return paddle.index_add(*flat, 0, rows.flatten(0, 1)).reshape(lengths_of(x))
        places = self._in_all_tables(x, index).unsqueeze(1)
        return paddle.scatter_nd_add(x.flatten(0, 1), places, rows.flatten(0, 1)).reshape(
            lengths_of(x)
        )

    @property
    def needs_fixed_order(self) -> bool:
        """On a GPU, only `index_add` and an embedding's gradient can be told to add up in order."""
        spec = self.spec
        return spec.device == "gpu" and spec.deterministic and paddle.in_dynamic_mode()

    def _gathered(self, x: Value, index: Value, axis: int) -> Value:
        if x.stop_gradient or not self.needs_fixed_order:
            return paddle.gather(x, index, axis)
        first = x.moveaxis(axis, 0)
        rows = functional.embedding(index, first.reshape([len(first), -1]))
        return rows.reshape([-1, *first.shape[1:]]).moveaxis(0, axis)

    def causal_mask(self, queries: int, keys: int) -> Value:
        """An eager step would otherwise send it to the device each time."""
        if not paddle.in_dynamic_mode():
            return super().causal_mask(queries, keys)
        return self._causal_masks(queries, keys)

    @cached_property
    def _causal_masks(self) -> Callable[[int, int], Value]:
        return cache(super().causal_mask)

    def _in_all_tables(self, x: Value, index: Value) -> Value:
        return (index + self.batch_range(x).unsqueeze(1) * lengths_of(x)[1]).flatten()

    def unstack(self, x: Value) -> list[Value]:
        if x.dtype == paddle.bool:  # It has no kernel for these.
            return [each.astype(x.dtype) for each in paddle.unstack(x.astype("int32"))]
        return paddle.unstack(x)

    def flipped(self, x: Value) -> Value:
        # `flip` takes twice as long.
        return paddle.index_select(x, paddle.arange(lengths_of(x)[1] - 1, -1, -1), 1)

    def arg_top_k(self, x: Value, count: int | None) -> Value:
        return paddle.argsort(x, descending=True, stable=True)[..., :count]

    def matmul(
        self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        return paddle.matmul(a, b, transpose_a, transpose_b)

    def conv2d(
        self,
        x: Value,
        kernel: Value,
        bias: Value = None,
        *,
        strides: Pair,
        pads: Pads,
        dilations: Pair,
        groups: int,
        **_: str,
    ) -> Value:
        return functional.conv2d(x, kernel, bias, strides, list(pads), dilations, groups)

    def conv3d(self, x: Value, kernel: Value, bias: Value = None, **window: Any) -> Value:
        options = window["strides"], list(window["pads"]), window["dilations"], window["groups"]
        return functional.conv3d(x, kernel, bias, *options)

    def max_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        return functional.max_pool3d(x, size, strides, list(pads))

    def avg_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        if self.spec.dtype == "float64":
            return super().avg_pool3d(x, size, strides, pads, layout)
        return functional.avg_pool3d(x, size, strides, list(pads), exclusive=True)

    def max_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        return functional.max_pool2d(x, size, strides, list(pads))

    def avg_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        if self.spec.dtype != "float64":
            return functional.avg_pool2d(x, size, strides, list(pads), exclusive=True)
        # The pooling kernel's gradient divides in float32, so parity sums by convolution.
        ones = paddle.ones([x.shape[1], 1, *size], x.dtype)
        sums, counts = (
            functional.conv2d(each, ones, None, strides, list(pads), groups=x.shape[1])
            for each in (x, paddle.ones_like(x[:1]))
        )
        return sums / counts

    def global_avg_pool(self, x: Value, layout: str) -> Value:
        if self.spec.dtype == "float64":
            return super().global_avg_pool(x, layout)
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def sum_of_squares(self, x: Value) -> Value:
        flat = x.reshape([-1])
        return paddle.matmul(flat, flat)

    def flash_attention(
        self, query: Value, key: Value, value: Value, scale: float, causal: bool
    ) -> Value:
        # The kernel has the usual scale built in.
        scaled = query * (scale * math.sqrt(query.shape[-1]))
        turned = (x.transpose([0, 2, 1, 3]) for x in (scaled, key, value))
        y = functional.scaled_dot_product_attention(*turned, is_causal=causal)
        return y.transpose([0, 2, 1, 3])

    def linear(self, x: Value, weight: Value, *bias: Value, weight_layout: str) -> Value:
        return functional.linear(x, weight, *bias)

    def layer_norm(self, x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
        if epsilon > LARGEST_EPSILON:
            return super().layer_norm(x, weight, bias, epsilon)
        return functional.layer_norm(x, x.shape[-1], *learning_alike(weight, bias), epsilon)

    def batch_norm(
        self, x: Value, weight: Value, bias: Value, *statistics: Value, axis: int, epsilon: float
    ) -> Value:
        if axis != 1:
            return super().batch_norm(x, weight, bias, *statistics, axis=axis, epsilon=epsilon)
        options = {"epsilon": epsilon, "use_global_stats": True}
        return functional.batch_norm(x, *statistics, *learning_alike(weight, bias), **options)

    def normalize_batch(
        self, x: Value, weight: Value, bias: Value, axis: int, epsilon: float
    ) -> tuple[Value, Value, Value]:
        # Given a single value for each channel, Paddle's kernel returns its input as it is.
        if axis != 1 or math.prod(x.shape) == x.shape[1]:
            return super().normalize_batch(x, weight, bias, axis, epsilon)
        # What it stores is unbiased on a GPU, but what it saves for its gradient never is.
        unused = paddle.zeros_like(weight), paddle.zeros_like(weight)
        y, _, _, mean, inverse, _ = _C_ops.batch_norm(
            x, *unused, *learning_alike(weight, bias), False, 0.0, epsilon, "NCHW", False, False
        )
        return y, mean, (1 / (inverse * inverse) - epsilon).clip(0)


def lengths_of(x: Value) -> list[Any]:
    """List the lengths of the axes. In an exported program, the batch's is a value."""
    return [paddle.shape(x)[axis] if n < 0 else n for axis, n in enumerate(x.shape)]


def learning_alike(*xs: Value) -> tuple[Value, ...]:
    """Some kernels give all their gradients or none, so the fixed inputs ask for theirs too."""
    if not paddle.in_dynamic_mode() or len({x.stop_gradient for x in xs}) == 1:
        return xs
    alike = tuple(x.detach() if x.stop_gradient else x for x in xs)
    for x in alike:
        x.stop_gradient = False
    return alike
