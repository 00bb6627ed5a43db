"""What `tuned` calls on a CPU in place of Paddle's slower kernels and gradients."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate
from typing import Any

from paddle import _C_ops

from crosstrain.backends import batch_norm
from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward, Shares, with_open_length
from crosstrain.backends.paddle import planes, quick, slabs
from crosstrain.backends.paddle.kernels import Kernels
from crosstrain.backends.paddle.ops import LARGEST_EPSILON
from crosstrain.backends.paddle.quick import rows, shaped, where_positive, with_gradient
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.layouts import SLABS
from crosstrain.graph.rewrites.windows import Window

Made = tuple[list[Value], Backward]


class TunedOperations(Kernels):
    in_place = "relu", "bias_add"
    with_gradient = staticmethod(with_gradient)
    normalize_shares = batch_norm.normalize_shares

    # These skip Paddle's Python layer, in which the shards' threads would wait for each other.
    square, rsqrt = staticmethod(_C_ops.square), staticmethod(_C_ops.rsqrt)
    affine = staticmethod(quick.affine)

    @property
    def tuned_kernels(self) -> dict[str, str]:
        return {
            "linear": "dense layers on quicker kernels",
            "layer_norm": "layer norms on quicker kernels",
            "batch_norm_training": "batch norms with their gradients written out",
        }

    def reshape(self, x: Value, shape: Shape) -> Value:
        return _C_ops.reshape(x, with_open_length(shape))

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        merged, fewer, shape = _with_fewest_axes(tuple(x.shape), tuple(order))
        return shaped(_C_ops.transpose(shaped(x, *merged), fewer) if fewer[1:] else x, *shape)

    def accumulate(self, total: Value, x: Value, factor: float = 1.0) -> Value:
        # A descent at a negative rate adds a multiple in one pass.
        _C_ops.sgd_(total, quick.filled(1, -factor, x.dtype), x, None, False)
        return total

    def matmul(
        self, a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        return _C_ops.matmul(a, b, transpose_a, transpose_b)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        if min(lengths) < 1 or not x.is_floating_point():
            return _C_ops.split(x, list(lengths), axis)

        def forward(x: Value) -> Made:
            return quick.pieces(x, axis, lengths), lambda *dys: [_C_ops.concat(list(dys), axis)]

        return with_gradient(forward, x)

    def concat(self, *xs: Value, axis: int) -> Value:
        lengths = [x.shape[axis] for x in xs]
        if not axis or min(lengths) < 1:
            return _C_ops.concat(list(xs), axis)

        def forward(*xs: Value) -> Made:
            return [_C_ops.concat(list(xs), axis)], lambda dy: quick.pieces(dy, axis, lengths)

        return with_gradient(forward, *xs)[0]

    def mean(self, x: Value, axes: Shape, keep: bool = False) -> Value:
        shape, others = x.shape, x.ndim - len(axes)
        if x.stop_gradient or not others or sorted(axes) != list(range(others, x.ndim)):
            return super().mean(x, axes, keep)

        def forward(x: Value) -> Made:
            def backward(dy: Value) -> list[Value]:
                shares = quick.filled(count := math.prod(shape[others:]), 1 / count, dy.dtype)
                return [shaped(quick.product(shaped(dy, -1, 1), shaped(shares, 1, -1)), *shape)]

            return [_C_ops.mean(x, axes, keep)], backward

        return with_gradient(forward, x)[0]

    def take(self, x: Value, index: Value, axis: int) -> Value:
        if axis or x.ndim != 2 or index.ndim != 1 or x.stop_gradient:
            return super().take(x, index, axis)
        count = x.shape[0]

        def forward(x: Value) -> Made:
            return [_C_ops.gather(x, index, 0)], lambda dy: [quick.summed_at(dy, index, count)]

        return with_gradient(forward, x)[0]

    def segment_sum(self, x: Value, index: Value, count: int) -> Value:
        if x.ndim != 2 or not x.is_floating_point():
            return super().segment_sum(x, index, count)

        def forward(x: Value) -> Made:
            return [quick.summed_at(x, index, count)], lambda dy: [_C_ops.gather(dy, index, 0)]

        return with_gradient(forward, x)[0]

    def conv2d(self, x: Value, kernel: Value, bias: Value = None, **options: Any) -> Value:
        if options["layout"] != SLABS:
            y = super().conv2d(x, kernel, **options)
            return y if bias is None else self.bias_add(y, bias, 1, reuse=True)
        window = Window.over(tuple(x.shape), tuple(kernel.shape), options).turned
        return with_gradient(partial(slabs.convolve, window), x, kernel)[0]

    def max_of_runs(self, x: Value, starts: Sequence[int], count: int) -> Value:
        def forward(x: Value) -> Made:
            first, *rivals = (rows(x, start, count) for start in starts)
            *leaders, best = accumulate(rivals, _C_ops.maximum, initial=first)

            def backward(left: Value) -> list[Value]:
                won, are_apart = [], list(starts) == list(range(0, x.shape[0], count))
                # The rewrite gathers the rows for this alone, so runs that lie apart are spare.
                lead = _C_ops.subtract_ if are_apart else _C_ops.subtract
                for leader, rival in zip(leaders[::-1], rivals[::-1], strict=True):
                    # A rival must be strictly ahead, so a tie goes to the first.
                    won.append(where_positive(lead(rival, leader), left))
                    left = (_C_ops.subtract_ if won[1:] else _C_ops.subtract)(left, won[-1])
                if are_apart:
                    return [_C_ops.concat([left, *won[::-1]], 0)]
                dx = _C_ops.full(x.shape, 0, x.dtype, x.place)
                for start, own in zip(starts, [left, *won[::-1]], strict=True):
                    _C_ops.add_(rows(dx, start, count), own)
                return [dx]

            return [best], backward

        return with_gradient(forward, x)[0]

    def relu(self, x: Value, reuse: bool = False) -> Value:
        def forward(x: Value) -> Made:
            y = _C_ops.relu_(_alias(x)) if reuse else _C_ops.relu(x)
            return [y], lambda dy: [where_positive(y, dy)]

        return with_gradient(forward, x)[0]

    def kernel_planes(self, kernel: Value, window: Window) -> Value:
        return planes.convolution(window, kernel.dtype).planes_of(kernel.detach())

    def convolve_planes(self, x: Value, kernel: Value, made: Value, window: Window) -> Value:
        return with_gradient(partial(planes.convolution(window, x.dtype), made), x, kernel)[0]

    def cross_entropy(self, logits: Value, labels: Value, smoothing: float) -> Value:
        if smoothing:
            return super().cross_entropy(logits, labels, smoothing)

        def forward(logits: Value) -> Made:
            column = shaped(labels, *labels.shape, 1)
            shifted = _C_ops.subtract(logits, _C_ops.max(logits, [-1], True))
            odds = _C_ops.exp(shifted)
            sums = _C_ops.sum(odds, [-1], odds.dtype, True)
            picked = _C_ops.take_along_axis(shifted, column, column.ndim - 1)

            def backward(dy: Value) -> list[Value]:
                dy = shaped(dy, *column.shape)
                spread = _C_ops.multiply(odds, _C_ops.divide(dy, sums))
                return [_C_ops.put_along_axis(spread, column, -dy, column.ndim - 1, "add", True)]

            return [shaped(_C_ops.subtract(_C_ops.log(sums), picked), *labels.shape)], backward

        return with_gradient(forward, logits)[0]

    def bias_add(self, x: Value, bias: Value, axis: int, reuse: bool = False) -> Value:
        learns = not bias.stop_gradient

        def forward(x: Value, bias: Value) -> Made:
            y = quick.affine(_alias(x), None, bias, axis, reuse=reuse)
            return [y], lambda dy: [dy, quick.channel_sums(dy, axis) if learns else None]

        return with_gradient(forward, x, bias)[0]

    def linear(self, x: Value, weight: Value, *bias: Value, weight_layout: str) -> Value:
        y = _C_ops.matmul(x, weight, False, False)
        return self.bias_add(y, bias[0], y.ndim - 1, reuse=True) if bias else y

    def layer_norm(self, x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
        if epsilon > LARGEST_EPSILON or x.shape[-1] == 1:
            return super().layer_norm(x, weight, bias, epsilon)
        # To a batch norm, whose gradient is six times quicker, each row is a channel.
        lines = shaped(x, 1, -1, x.shape[-1])
        # These stand for the stored statistics, the weight and the bias.
        unused = (_C_ops.full([lines.shape[1]], n, x.dtype, x.place) for n in (0, 0, 1, 0))
        y = _C_ops.batch_norm(lines, *unused, False, 0.0, epsilon, "NCHW", False, False)
        return self._scaled(shaped(y[0], *x.shape), weight, bias, x.ndim - 1)

    def batch_norm(
        self, x: Value, weight: Value, bias: Value, *statistics: Value, axis: int, epsilon: float
    ) -> Value:
        if axis == 1:
            return super().batch_norm(x, weight, bias, *statistics, axis=axis, epsilon=epsilon)
        scale = weight * _C_ops.rsqrt(statistics[1] + epsilon)
        return self._scaled(x, scale, bias - statistics[0] * scale, axis)

    def channel_sums(self, parts: list[Value], shares: Shares, axis: int) -> Value:
        sums = (quick.channel_sums(x, axis) for x in parts)
        pairs = zip(sums, shares.presence, strict=True)
        return reduce(_C_ops.add, (each if present else each * 0 for each, present in pairs))

    def two_scaled(
        self, x: Value, x_scale: Value, y: Value, y_scale: Value, shift: Value, axis: int
    ) -> Value:
        y = quick.affine(y, y_scale, shift, axis, reuse=True)
        return _C_ops.add_(y, quick.affine(x, x_scale, None, axis))

    def _scaled(self, x: Value, scale: Value, shift: Value, axis: int) -> Value:
        def forward(x: Value, scale: Value, shift: Value) -> Made:
            kept, shifts = None if scale.stop_gradient else x, not shift.stop_gradient

            def backward(dy: Value) -> list[Value]:
                return [
                    quick.affine(dy, scale, None, axis),
                    None if kept is None else quick.channel_sums(dy * kept, axis),
                    quick.channel_sums(dy, axis) if shifts else None,
                ]

            return [quick.affine(x, scale, shift, axis)], backward

        return with_gradient(forward, x, scale, shift)[0]


@lru_cache(maxsize=1024)
def _with_fewest_axes(shape: Shape, order: Shape) -> tuple[list[int], list[int], list[int]]:
    """Merge the axes that stay together, which makes a transposition several times quicker."""
    runs: list[list[int]] = []
    for axis in (axis for axis in order if shape[axis] != 1):
        if runs and runs[-1][-1] < axis and math.prod(shape[runs[-1][-1] + 1 : axis]) == 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    before = sorted(runs)
    merged = [math.prod(shape[axis] for axis in run) for run in before]
    return merged, list(map(before.index, runs)), [shape[axis] for axis in order]


def _alias(x: Value) -> Value:
    """The same memory under another name, which Paddle's autograd lets a kernel write over."""
    return shaped(x, *x.shape)
