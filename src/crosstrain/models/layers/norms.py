"""Layers that normalise."""

from crosstrain.models.layer import Layer, LayerBuilder, as_float32
from crosstrain.sections import Positive, Share


class BatchNorm(Layer):
    kind = "batch_norm"
    momentum: Share = 0.9
    epsilon: Positive = 1e-5

    def build(self, builder: LayerBuilder, x: str) -> str:
        *others, channels = builder.shape(x)
        weight = builder.parameter("weight", (channels,), "scale", 1.0)
        bias = builder.parameter("bias", (channels,), "bias", 0.0)
        mean = builder.parameter("running_mean", (channels,), "statistic", 0.0)
        variance = builder.parameter("running_var", (channels,), "statistic", 1.0)
        inputs = (x, weight, bias, mean, variance)
        options = {"axis": len(others), "epsilon": as_float32(self.epsilon)}
        if builder.is_frozen:
            return builder.batch_norm(*inputs, **options)
        y, *moved = builder.batch_norm_training(*inputs, **options, momentum=self.momentum)
        builder.updates.update(zip((mean, variance), moved, strict=True))
        return y


class LayerNorm(Layer):
    kind = "layer_norm"
    epsilon: Positive = 1e-5

    def build(self, builder: LayerBuilder, x: str) -> str:
        weight = builder.parameter("weight", builder.shape(x)[-1:], "scale", 1.0)
        bias = builder.parameter("bias", builder.shape(x)[-1:], "bias", 0.0)
        return builder.layer_norm(x, weight, bias, epsilon=as_float32(self.epsilon))
