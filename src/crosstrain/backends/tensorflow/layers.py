"""What both presets share: the variables' layout, padding, dropout and a team's batch norm."""

import math

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Forward, Pass, Value
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.models import nodes


class Layers(Forward):
    variables: dict[str, tf.Variable]

    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        self.spec = spec
        self.peers = peers

    def to_native(self, name: str, stored: np.ndarray) -> np.ndarray:
        value = stored.transpose(2, 3, 1, 0) if stored.ndim == 4 else stored.T
        return value.reshape(self.variables[name].shape).astype(self.spec.dtype)

    def to_stored(self, name: str, native: np.ndarray) -> np.ndarray:
        value = native.reshape(native_shape(self.spec.graph.tensors[name].shape))
        return value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T

    def forward_parts(
        self, layers: tuple[nodes.Node, ...], parts: list[Value], nows: list[Pass]
    ) -> list[Value]:
        return [self.forward(layers, x, now) for x, now in zip(parts, nows, strict=True)]

    def dropout(self, node: nodes.Dropout, x: Value, now: Pass) -> Value:
        if not (now.training and node.rate):
            return x
        return x * (tf.cast(now.masks[node.name], x.dtype) * (1 / (1 - node.rate)))

    def composed_batch_norm(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        """From plain operations, so that the statistics can span the team's whole batch."""
        weight, bias, mean, variance = (self.variables[f"{node.name}.{r}"] for r in node.tensors)
        wide = tf.cast(x, self.spec.dtype)
        if now.training and not node.frozen:
            batch_mean = self._mean_over_batch(node, wide, now)
            centred = wide - batch_mean
            batch_variance = self._mean_over_batch(node, tf.square(centred), now)
            for stored, seen in ((mean, batch_mean), (variance, batch_variance)):
                stored.assign(node.momentum * stored + (1 - node.momentum) * seen)
            variance = batch_variance
        else:
            centred = wide - mean
        scale = weight * tf.math.rsqrt(variance + node.epsilon)
        return tf.cast(centred * scale + bias, x.dtype)

    def _mean_over_batch(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        # One axis at a time: over three at once the rounding error reaches 1e-4.
        for _ in node.in_shape:
            x = tf.reduce_sum(x, 0)
        return self.peers.sum([x * now.present])[0] / (now.total * math.prod(node.in_shape[:-1]))


def native_shape(stored: nodes.Shape) -> nodes.Shape:
    return (*stored[2:], stored[1], stored[0]) if len(stored) > 1 else stored


def padding_mode(node: nodes.Windowed) -> str:
    return "SAME" if node.same else "VALID"


def pad_by_number(node: nodes.Windowed, x: Value, fill: float = 0) -> Value:
    """Add the padding that `padding_mode` cannot express."""
    if node.same or not any(node.pads):
        return x
    edges = [(0, 0), node.pads[:2], node.pads[2:], (0, 0)]
    return tf.pad(x, edges, constant_values=tf.constant(fill, x.dtype) if fill else 0)


def skips_pixels(node: nodes.Conv) -> bool:
    """Whether to take every stride-th pixel first, and convolve those with a stride of 1.

    oneDNN's filter gradient for a strided 1×1 convolution corrupts the heap when the channels do
    not fill its vectors.
    """
    return node.size == 1 and node.stride > 1 and node.in_shape[-1] // node.groups % 16 != 0


def conv_input(node: nodes.Conv, x: Value) -> Value:
    x = pad_by_number(node, x)
    return x[:, :: node.stride, :: node.stride] if skips_pixels(node) else x


def conv_stride(node: nodes.Conv) -> int:
    return 1 if skips_pixels(node) else node.stride


def uncount_padding(node: nodes.AvgPool, means: Value) -> Value:
    """Correct the means of windows that held zeros from `pad_by_number`."""
    if node.same or not any(node.pads):
        return means
    inside = []
    for length, count in zip(node.in_shape[:2], node.out_shape[:2], strict=True):
        starts = np.arange(count) * node.stride - node.pads.top
        inside.append(np.minimum(starts + node.size, length) - np.maximum(starts, 0))
    return means * tf.constant(node.size**2 / np.outer(*inside)[..., None], means.dtype)
