"""What `tuned` calls on a CPU in place of Paddle's slower kernels, on the shared path."""

from collections.abc import Sequence

from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.operations import with_open_length
from crosstrain.backends.paddle.kernels import Kernels
from crosstrain.backends.paddle.ops import LARGEST_EPSILON, learning_alike
from crosstrain.graph.operations import Shape


class TunedOperations(Kernels):
    @property
    def tuned_kernels(self) -> dict[str, str]:
        return {
            "linear": "dense layers on quicker kernels",
            "layer_norm": "layer norms on quicker kernels",
        }

    # These skip Paddle's Python layer, in which the shards' threads would wait for each other.

    def reshape(self, x: Value, shape: Shape) -> Value:
        return _C_ops.reshape(x, with_open_length(shape))

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        return _C_ops.split(x, list(lengths), axis)

    def linear(self, x: Value, weight: Value, *bias: Value, weight_layout: str) -> Value:
        y = _C_ops.matmul(x, weight, False, False)
        return _affine(y, _filled(y, -1, 1), bias[0]) if bias else y

    def layer_norm(self, x: Value, weight: Value, bias: Value, epsilon: float) -> Value:
        if epsilon > LARGEST_EPSILON or x.shape[-1] == 1:
            return super().layer_norm(x, weight, bias, epsilon)
        # To a batch norm, whose gradient is six times quicker, each row is a channel.
        rows = _C_ops.reshape(x, [1, -1, x.shape[-1]])
        # These stand for the stored statistics, the weight and the bias.
        unused = (_filled(rows, 1, value) for value in (0, 0, 1, 0))
        y = _C_ops.batch_norm(rows, *unused, False, 0.0, epsilon, "NCHW", False, False)
        return _affine(_C_ops.reshape(y[0], x.shape), weight, bias)


def _filled(x: Value, axis: int, value: float) -> Value:
    return _C_ops.full([x.shape[axis]], value, x.dtype, x.place)


def _affine(x: Value, scale: Value, shift: Value) -> Value:
    """Scale and shift the last axis. A broadcast's gradient would take three times as long."""
    return _C_ops.affine_channel(x, *learning_alike(scale, shift), "NHWC")
