"""PyTorch's operations, called as its modules call them. N×H×W×C is its channels-last format."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from crosstrain.backends import operations
from crosstrain.backends.api import Value
from crosstrain.backends.info import processor
from crosstrain.backends.operations import delegating, reduction, with_open_length
from crosstrain.graph.operations import DType, Pads, Pair, Shape, order_of

_HEADS_FIRST = (0, 2, 1, 3), (2, 0, 3, 1, 4)
"""Attention's transpositions, whose kernels take any strides and need no copy."""
_FEWEST_ROWS, _FEWEST_WEIGHTS = 256, 2**14
"""A smaller product does not pay for oneDNN's copy of the weights."""


@delegating(torch, "abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh maximum where sigmoid")
@delegating(torch, "asin acos atan stack")
@delegating(functional, "relu relu6 silu")
class Operations(operations.Operations):
    sum = reduction(torch.sum, "keepdim")
    max = reduction(torch.amax, "keepdim")
    mean = reduction(torch.mean, "keepdim")
    unstack = staticmethod(torch.unbind)

    @cached_property
    def tuned_kernels(self) -> dict[str, str]:
        # On AMD's processors MKL leaves AVX-512 unused, and oneDNN's convolutions do not.
        spec, found = self.spec, processor()
        is_slow = found.vendor == "AuthenticAMD" and "avx512f" in found.flags
        gains = is_slow and spec.is_tuned_on_cpu and not (spec.compiled or spec.is_mixed)
        return {"linear": "large dense layers as 1×1 convolutions"} if gains else {}

    def constant(self, value: Any, shape: Shape, dtype: DType) -> Value:
        device = "cuda" if self.spec.device == "gpu" else "cpu"
        return torch.from_numpy(np.array(value, self.dtype(dtype))).to(device)

    def batch_range(self, x: Value) -> Value:
        return torch.arange(x.shape[0], device=x.device)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x.to(getattr(torch, self.dtype(dtype)))

    def cast_like(self, x: Value, other: Value) -> Value:
        return x.to(other.dtype)

    def stop_gradient(self, x: Value) -> Value:
        return x.detach()

    def argmax(self, x: Value, axis: int) -> Value:
        return x.argmax(axis)

    def one_hot(self, x: Value, depth: int) -> Value:
        return self.cast(functional.one_hot(x, depth), "float")

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x.reshape(with_open_length(shape))

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        if tuple(order) in _HEADS_FIRST:
            return x.permute(order)
        # An axis of length 1 would keep its stride, and grey images would pass for channels last.
        turned = x.permute(order).contiguous()
        return turned.view(-1).view_as(turned)

    def concat(self, *xs: Value, axis: int) -> Value:
        return torch.cat(xs, axis)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        return list(x.split(list(lengths), axis))

    def pad(self, x: Value, widths: tuple[Pair, ...], value: float = 0.0) -> Value:
        return functional.pad(x, [width for both in widths[::-1] for width in both], value=value)

    def take(self, x: Value, index: Value, axis: int) -> Value:
        return x.index_select(axis, index.reshape(-1)).unflatten(axis, index.shape)

    def take_along(self, x: Value, index: Value) -> Value:
        return x.take_along_dim(index[..., None], -1)[..., 0]

    def segment_sum(self, x: Value, index: Value, count: int) -> Value:
        return x.new_zeros((count, *x.shape[1:])).index_add(0, index, x)

    def gather(self, x: Value, index: Value) -> Value:
        return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))

    def scatter_add(self, x: Value, rows: Value, index: Value) -> Value:
        return x.scatter_add(1, index[..., None].expand_as(rows), rows)

    def flipped(self, x: Value) -> Value:
        return x.flip(1)

    def cumsum(self, x: Value, axis: int) -> Value:
        return x.cumsum(axis)

    def arg_top_k(self, x: Value, count: int | None) -> Value:
        # `topk` gives ties in no fixed order.
        return x.argsort(descending=True, stable=True)[..., :count]

    def matmul(
        self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        # Left to itself, it would copy a stack of matrices into one to multiply them by another.
        return (a.expand(*b.shape[:-2], -1, -1) if a.ndim < b.ndim else a) @ b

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
        layout: str,
        kernel_layout: str,
    ) -> Value:
        x, kernel = view(x, layout, "NCHW"), view(kernel, kernel_layout, "OIHW")
        if layout == "NHWC" and max(strides) > 1 and kernel.shape[2:] == (1, 1) and x.shape[1] % 16:
            # oneDNN's filter gradient is wrong when these channels do not fill a vector.
            x = _padded(x, pads, (0, 0), 0.0)[0][:, :, :: strides[0], :: strides[1]]
            strides, pads = (1, 1), (0, 0, 0, 0)
        x, padding = _padded(x, pads, pads[::2], 0.0)
        y = functional.conv2d(x, kernel, bias, strides, padding, dilations, groups)
        return view(y, "NCHW", layout)

    def conv3d(
        self, x: Value, kernel: Value, bias: Value = None, *, pads: Pads, layout: str, **window: Any
    ) -> Value:
        x, padding = _padded(view(x, layout, "NCDHW"), pads, pads[::2], 0.0)
        kernel = view(kernel, window["kernel_layout"], "OIDHW")
        options = window["strides"], padding, window["dilations"], window["groups"]
        return view(functional.conv3d(x, kernel, bias, *options), "NCDHW", layout)

    def max_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        if x.is_cuda and self.spec.deterministic:  # That mode refuses the kernel's gradient.
            return super().max_pool3d(x, size, strides, pads, layout)
        x, padding = _padded(view(x, layout, "NCDHW"), pads, _halves(size), -math.inf)
        return view(functional.max_pool3d(x, size, strides, padding), "NCDHW", layout)

    def avg_pool3d(self, x: Value, size: Shape, strides: Shape, pads: Pads, layout: str) -> Value:
        # On a GPU the kernel's gradient does not repeat its bits.
        if any(pads) or x.is_cuda:
            return super().avg_pool3d(x, size, strides, pads, layout)
        y = functional.avg_pool3d(view(x, layout, "NCDHW"), size, strides)
        return view(y, "NCDHW", layout)

    def max_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        x = view(x, layout, "NCHW")
        rounds_up = all(map(_rounds_up, x.shape[2:], size, strides, pads[::2], pads[1::2]))
        x, padding = (x, pads[::2]) if rounds_up else _padded(x, pads, _halves(size), -math.inf)
        y = functional.max_pool2d(x, size, strides, padding, ceil_mode=rounds_up)
        return view(y, "NCHW", layout)

    def avg_pool(self, x: Value, size: Pair, strides: Pair, pads: Pads, layout: str) -> Value:
        x = view(x, layout, "NCHW")
        # CUDA's kernel for channels last puts the gradient in the wrong places if it pads.
        most = (0, 0) if x.is_cuda and layout == "NHWC" else _halves(size)
        padded, padding = _padded(x, pads, most, 0.0)
        y = functional.avg_pool2d(padded, size, strides, padding, count_include_pad=False)
        if padded is not x:
            inside, _ = _padded(x.new_ones((1, 1, *x.shape[2:])), pads, most, 0.0)
            y = y / functional.avg_pool2d(inside, size, strides)
        return view(y, "NCHW", layout)

    def leaky_relu(self, x: Value, slope: float) -> Value:
        return functional.leaky_relu(x, slope)

    def gelu(self, x: Value, approximate: bool) -> Value:
        return functional.gelu(x, approximate="tanh" if approximate else "none")

    def hard_swish(self, x: Value) -> Value:
        # CUDA's kernel has its sixth in float32, which parity would see.
        is_exact = x.is_cuda and x.dtype == torch.float64
        return super().hard_swish(x) if is_exact else functional.hardswish(x)

    def straight_through(self, x: Value, factor: Value) -> Value:
        if self.spec.is_tuned_on_cpu and not self.spec.compiled and factor.all():
            return x
        return _StraightThrough.apply(x, factor)

    def log_softmax(self, x: Value) -> Value:
        return x.log_softmax(-1)

    def softmax(self, x: Value) -> Value:
        return x.softmax(-1)

    def cross_entropy(self, logits: Value, labels: Value, smoothing: float) -> Value:
        flat = logits.flatten(0, -2), labels.flatten()
        losses = functional.cross_entropy(*flat, reduction="none", label_smoothing=smoothing)
        return losses.view_as(labels)

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        *bias: Value,
        scale: float,
        causal: bool = False,
    ) -> Value:
        if bias and bias[0].dtype != query.dtype:
            # The least float32 would become -inf, and so hide what it only weighs down.
            bounded = bias[0].clamp(min=torch.finfo(query.dtype).min / 2)
            bias = (bias[0].where(bias[0].isinf(), bounded).to(query.dtype),)
        return functional.scaled_dot_product_attention(
            query, key, value, *bias, is_causal=causal, scale=scale
        )

    def fused_attention(self, *shapes: Shape, causal: bool = False) -> str | None:
        dtype = self.spec.narrow or self.spec.dtype
        like = self.constant(0, (), "float").to(getattr(torch, dtype))
        given = [like.new_empty([abs(length) for length in shape]) for shape in shapes]
        given[0].requires_grad_()
        chosen = SDPBackend(torch._fused_sdp_choice(*given, is_causal=causal))
        if chosen == SDPBackend.MATH:
            return None
        return f"scaled_dot_product_attention ({chosen.name.lower().replace('_', ' ')})"

    def linear(self, x: Value, weight: Value, *bias: Value, weight_layout: str) -> Value:
        weight = view(weight, weight_layout, "OI")
        is_large = x.numel() >= _FEWEST_ROWS * x.shape[-1] and weight.numel() >= _FEWEST_WEIGHTS
        if not (is_large and "linear" in self.tuned_kernels):
            return functional.linear(x, weight, *bias)
        pixels = view(x.reshape(1, 1, -1, x.shape[-1]), "NHWC", "NCHW")
        y = functional.conv2d(pixels, view(weight[:, None, None], "OHWI", "OIHW"), *bias)
        return view(y, "NCHW", "NHWC").reshape(*x.shape[:-1], -1)

    def layer_norm(self, x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
        y = functional.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, epsilon)
        return y.to(x.dtype)

    def batch_norm(
        self, x: Value, weight: Value, bias: Value, *statistics: Value, axis: int, epsilon: float
    ) -> Value:
        y = functional.batch_norm(x.movedim(axis, 1), *statistics, weight, bias, eps=epsilon)
        return y.movedim(1, axis)

    def normalize_batch(
        self, x: Value, weight: Value, bias: Value, axis: int, epsilon: float
    ) -> tuple[Value, Value, Value]:
        # The kernel refuses a single value for each channel.
        if (count := x.numel() // x.shape[axis]) == 1:
            return super().normalize_batch(x, weight, bias, axis, epsilon)
        # With a momentum of 1 it hands over the batch's mean and its unbiased variance.
        mean, variance = (weight.new_zeros(weight.shape) for _ in range(2))
        y = functional.batch_norm(
            x.movedim(axis, 1), mean, variance, weight, bias, True, 1.0, epsilon
        )
        return y.movedim(1, axis), mean, variance * ((count - 1) / count)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Value, factor: Value) -> Value:
        return x * factor

    @staticmethod
    def backward(context: Any, gradient: Value) -> tuple[Value, None]:
        return gradient, None


def view(x: Value, old: str, new: str) -> Value:
    return x if old == new else x.permute(order_of(old, new))


def _halves(size: Shape) -> Shape:
    return tuple(length // 2 for length in size)


def _rounds_up(length: int, size: int, stride: int, before: int, after: int) -> bool:
    """Say whether `ceil_mode` gives the further padding at the far edge, which saves a copy."""
    fits = (length + before + after - size) % stride == 0
    return fits and 0 < after - before < stride and 2 * before <= size and after < size


def _padded(x: Value, pads: Pads, most: Sequence[int], value: float) -> tuple[Value, Shape]:
    """A kernel pads both sides alike, by `most` at most. Any other padding is added here."""
    sides = list(zip(pads[::2], pads[1::2], strict=True))
    if all(before == after <= limit for (before, after), limit in zip(sides, most, strict=True)):
        return x, pads[::2]
    widths = [width for both in sides[::-1] for width in both]
    return functional.pad(x, widths, value=value), (0,) * len(sides)
