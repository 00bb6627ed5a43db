"""TensorFlow's operations, called as Keras's layers call them. Images are N×H×W×C."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends import batch_norm, lstm, operations
from crosstrain.backends.api import Value
from crosstrain.backends.operations import (
    Forward,
    Shares,
    Step,
    delegating,
    reduction,
    with_open_length,
)
from crosstrain.graph.operations import DType, Pads, Pair, Shape, edges_of, same_pads


@delegating(tf.math, "abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh maximum sigmoid")
@delegating(tf, "stop_gradient where argmax matmul asin acos atan cumsum stack unstack")
@delegating(tf.nn, "relu relu6 silu softmax log_softmax")
class Operations(operations.Operations):
    sum = reduction(tf.reduce_sum, "keepdims")
    max = reduction(tf.reduce_max, "keepdims")
    mean = reduction(tf.reduce_mean, "keepdims")

    @property
    def tuned_kernels(self) -> dict[str, str]:
        if not self.spec.is_tuned_on_cpu or self.spec.compiled:
            return {}
        fused = {} if self.spec.is_mixed else {"gelu": "each GELU fused into one loop"}
        return fused | {"lstm": lstm.DESCRIPTION}

    def constant(self, value: Any, shape: Shape, dtype: DType) -> Value:
        return tf.constant(np.asarray(value, self.dtype(dtype)))

    def cast(self, x: Value, dtype: DType) -> Value:
        return tf.cast(x, self.dtype(dtype))

    def cast_like(self, x: Value, other: Value) -> Value:
        return tf.cast(x, other.dtype)

    def batch_range(self, x: Value) -> Value:
        return tf.range(tf.shape(x, tf.int64)[0])

    def one_hot(self, x: Value, depth: int) -> Value:
        return tf.one_hot(x, depth, dtype=self.spec.dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return tf.reshape(x, tf.constant(with_open_length(shape), tf.int64))

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        return tf.transpose(x, order)

    def concat(self, *xs: Value, axis: int) -> Value:
        return tf.concat(xs, axis)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        return tf.split(x, len(lengths) if len(set(lengths)) == 1 else list(lengths), axis)

    def pad(self, x: Value, widths: tuple[Pair, ...], value: float = 0.0) -> Value:
        return tf.pad(x, widths, constant_values=np.asarray(value, x.dtype.as_numpy_dtype))

    def take(self, x: Value, index: Value, axis: int) -> Value:
        if axis or not x.dtype.is_floating or x.shape[0] is None:
            return tf.gather(x, index, axis=axis)
        # Along this axis TensorFlow's own gradient is sparse, and that of a segment sum is masked.
        return _with_gradient(
            lambda x: tf.gather(x, index), lambda dy: self.segment_sum(dy, index, x.shape[0]), x
        )

    def take_along(self, x: Value, index: Value) -> Value:
        rows = tf.range(tf.size(index, tf.int64)) * x.shape[-1]
        places = tf.reshape(rows + tf.reshape(index, [-1]), [-1, 1])
        return tf.reshape(tf.gather_nd(tf.reshape(x, [-1]), places), tf.shape(index))

    def segment_sum(self, x: Value, index: Value, count: int) -> Value:
        return _with_gradient(
            lambda x: tf.math.unsorted_segment_sum(x, index, count),
            lambda dy: tf.gather(dy, index),
            x,
        )

    def gather(self, x: Value, index: Value) -> Value:
        def take(x: Value) -> Value:
            return tf.gather(x, index, batch_dims=1)

        shape = tf.shape(x, tf.int64)
        is_float = x.dtype.is_floating
        return (
            _with_gradient(take, lambda dy: _summed_at(dy, index, shape), x)
            if is_float
            else take(x)
        )

    def scatter_add(self, x: Value, rows: Value, index: Value) -> Value:
        add = partial(_summed_at, index=index, shape=tf.shape(x, tf.int64))
        is_float = x.dtype.is_floating
        sums = (
            _with_gradient(add, lambda dy: self.gather(dy, index), rows) if is_float else add(rows)
        )
        return x + tf.ensure_shape(sums, x.shape)

    def arg_top_k(self, x: Value, count: int | None) -> Value:
        return self.cast(tf.math.top_k(x, count or x.shape[-1] or tf.shape(x)[-1]).indices, "int")

    def scan(
        self, step: Step, state: list[Value], rows: list[Value], reverse: bool
    ) -> tuple[list[Value], list[Value]]:
        length = rows[0].shape[0] or tf.shape(rows[0])[0]
        sources = [tf.TensorArray(x.dtype, length).unstack(x) for x in rows]
        # Only the types of this step's outputs are used.
        _, first = step(state, [x[0] for x in rows])
        sinks = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in first]

        def body(done: Value, old: list[Value], sinks: list[Any]) -> tuple[Any, ...]:
            at = length - 1 - done if reverse else done
            new, made = step(old, [each.read(at) for each in sources])
            new = [tf.ensure_shape(x, like.shape) for x, like in zip(new, old, strict=True)]
            return done + 1, new, [sink.write(at, y) for sink, y in zip(sinks, made, strict=True)]

        _, state, sinks = tf.while_loop(
            lambda done, *_: done < length, body, (0, state, sinks), maximum_iterations=length
        )
        pairs = zip(sinks, first, strict=True)
        return state, [tf.ensure_shape(e.stack(), (rows[0].shape[0], *y.shape)) for e, y in pairs]

    def conv3d(self, x: Value, kernel: Value, *bias: Value, groups: int, **window: Any) -> Value:
        strides, pads, dilations = window["strides"], window["pads"], window["dilations"]
        is_dilated = max(dilations) > 1
        if is_dilated:
            # TensorFlow takes strides or dilations, and not both.
            x, padding = self.pad(x, edges_of(pads)), "VALID"
        else:
            x, padding = self._padded(x, kernel.shape[:3], strides, pads)
        options = {"dilations": dilations} if is_dilated else {"strides": strides}
        options |= {"padding": padding, "data_format": "NDHWC"}
        y = self._grouped(x, kernel, groups, **options)
        y = y[:, :: strides[0], :: strides[1], :: strides[2]] if is_dilated else y
        return self.bias_add(y, bias[0], 4) if bias else y

    def conv2d(
        self,
        x: Value,
        kernel: Value,
        *bias: Value,
        strides: Pair,
        pads: Pads,
        dilations: Pair,
        groups: int,
        **_: str,
    ) -> Value:
        height, width, depth, filters = kernel.shape
        span = (height - 1) * dilations[0] + 1, (width - 1) * dilations[1] + 1
        if self.spec.is_tuned_on_cpu and any(pads) and any(np.less(x.shape[1:3], span)):
            # With AVX2, oneDNN is 30 times slower on a map that is smaller than the kernel.
            # A larger one is better left to it, since it skips the taps on its own padding.
            x, pads = self.pad(x, edges_of(pads)), (0, 0, 0, 0)
        x, padding = self._padded(x, span, strides, pads)
        skipped, is_depthwise = (1, 1), groups > 1 and depth == 1
        if max(strides) > 1 and span == (1, 1) and depth % 16:
            # oneDNN's filter gradient corrupts the heap when these channels do not fill a vector.
            x, strides = x[:, :: strides[0], :: strides[1]], (1, 1)
        elif max(strides) > 1 and (max(dilations) > 1 or (is_depthwise and len({*strides}) > 1)):
            # TensorFlow takes one or the other, and for a depthwise kernel only equal strides.
            x, padding = self.pad(x, edges_of(pads)) if padding == "SAME" else x, "VALID"
            skipped, strides = strides, (1, 1)
        if is_depthwise:
            kernel = tf.reshape(kernel, (height, width, groups, filters // groups))
            y = tf.nn.depthwise_conv2d(x, kernel, (1, *strides, 1), padding, dilations=dilations)
        else:
            window = {"strides": strides, "padding": padding, "dilations": dilations}
            y = self._grouped(x, kernel, groups, **window)
        y = y[:, :: skipped[0], :: skipped[1]] if max(skipped) > 1 else y
        return self.bias_add(y, bias[0], 3) if bias else y

    def _grouped(self, x: Value, kernel: Value, groups: int, **window: Any) -> Value:
        # cuDNN takes groups, and the CPU has no gradient kernel for them.
        if groups == 1 or self.spec.device == "gpu":
            return tf.nn.convolution(x, kernel, **window)
        pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
        return tf.concat([tf.nn.convolution(*pair, **window) for pair in pairs], -1)

    def max_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        x, padding = self._padded(x, size, strides, pads, x.dtype.min)
        return tf.nn.max_pool2d(x, size, strides, padding)

    def avg_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        padded, padding = self._padded(x, size, strides, pads)
        means = tf.nn.avg_pool2d(padded, size, strides, padding)
        if padded is x:
            return means
        inside = []
        for side in (0, 1):
            starts = np.arange(means.shape[1 + side]) * strides[side] - pads[2 * side]
            inside.append(np.minimum(starts + size[side], x.shape[1 + side]) - starts.clip(0))
        return means * tf.constant(np.prod(size) / np.outer(*inside)[..., None], means.dtype)

    def _padded(
        self, x: Value, size: Shape, strides: Shape, pads: Pads, value: float = 0.0
    ) -> tuple[Value, str]:
        """Add the padding that TensorFlow's two modes cannot express."""
        if any(pads) and tuple(pads) == same_pads(x.shape[1:-1], size, strides):
            return x, "SAME"
        return self.pad(x, edges_of(pads), value) if any(pads) else x, "VALID"

    def leaky_relu(self, x: Value, slope: float) -> Value:
        return tf.nn.leaky_relu(x, slope)

    def gelu(self, x: Value, approximate: bool) -> Value:
        if "gelu" not in self.tuned_kernels:
            return super().gelu(x, approximate)
        return self._fused_gelus[approximate](tf.identity(x))

    @cached_property
    def _fused_gelus(self) -> dict[bool, Callable[[Value], Value]]:
        plain = super().gelu
        return {each: _fused(partial(plain, approximate=each)) for each in (False, True)}

    def straight_through(self, x: Value, factor: Value) -> Value:
        return _with_gradient(lambda x: x * factor, lambda dy: dy, x)

    def sum_of_squares(self, x: Value) -> Value:
        return 2 * tf.nn.l2_loss(x)

    def bias_add(self, x: Value, bias: Value, axis: int) -> Value:
        if x.dtype == tf.bfloat16 and self.spec.device == "cpu":
            # That kernel's gradient adds up in 16 bits, which loses most of it.
            y = self.bias_add(self.cast(x, "float"), self.cast(bias, "float"), axis)
            return self.cast_like(y, x)
        is_last = axis == len(x.shape) - 1
        return tf.nn.bias_add(x, bias) if is_last else super().bias_add(x, bias, axis)

    def normalize_batch(
        self, x: Value, weight: Value, bias: Value, axis: int, epsilon: float
    ) -> tuple[Value, Value, Value]:
        if self._fuses_batch_norm(x):
            y, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
                x=x, scale=weight, offset=bias, mean=[], variance=[], epsilon=epsilon
            )
            count = tf.cast(tf.size(x, tf.int64) // x.shape[3], mean.dtype)
            return y, mean, unbiased * ((count - 1) / count)
        wide = tf.cast(x, weight.dtype)
        mean, variance = tf.nn.moments(wide, [a for a in range(len(x.shape)) if a != axis])
        along = (self._along(each, x, axis) for each in (mean, variance, bias, weight))
        return tf.cast(tf.nn.batch_normalization(wide, *along, epsilon), x.dtype), mean, variance

    def size(self, x: Value) -> Value:
        return self.cast(tf.size(x, tf.int64), "float")

    def _fuses_batch_norm(self, x: Value) -> bool:
        """cuDNN's kernel has no float64, and its variance of a single value is not a number."""
        is_tuned_on_gpu = self.spec.preset == "tuned" and self.spec.device == "gpu"
        has_area = len(x.shape) == 4 and x.shape[1] * x.shape[2] > 1
        return is_tuned_on_gpu and has_area and x.dtype != tf.float64

    normalize_shares = batch_norm.normalize_shares
    square = staticmethod(tf.square)

    def with_gradient(self, forward: Forward, *xs: Value) -> list[Value]:
        return tf.custom_gradient(lambda *xs: forward(*xs))(*map(tf.identity, xs))

    def channel_sums(self, parts: list[Value], shares: Shares, axis: int) -> Value:
        if not self.spec.is_tuned_on_cpu or axis == 0:
            return super().channel_sums(parts, shares, axis)
        # A product with ones takes a tenth of the time of a sum over the first axis.
        return super().channel_sums(list(map(_summed_by_product, parts)), shares, axis)


def _summed_by_product(x: Value) -> Value:
    length = x.shape[0] or tf.shape(x)[0]
    sums = tf.matmul(tf.ones((1, length), x.dtype), tf.reshape(x, (length, -1)))
    return tf.ensure_shape(
        tf.reshape(sums, tf.concat([[1], tf.shape(x)[1:]], 0)), (1, *x.shape[1:])
    )


def _summed_at(rows: Value, index: Value, shape: Value) -> Value:
    places = index + tf.range(shape[0])[:, None] * shape[1]
    return tf.reshape(tf.math.unsorted_segment_sum(rows, places, shape[0] * shape[1]), shape)


def _with_gradient(
    forward: Callable[..., Value], backward: Callable[..., Value], x: Value
) -> Value:
    return tf.custom_gradient(lambda x: (forward(x), backward))(tf.identity(x))


def _fused(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """XLA makes one loop of an elementwise function, and one of its gradient."""

    def gradient(x: Value, dy: Value) -> Value:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, dy)

    compiled = partial(tf.function, autograph=False, jit_compile=True)
    forward, backward = compiled(function), compiled(gradient)
    return tf.custom_gradient(lambda x: (forward(x), lambda dy: backward(x, dy)))
