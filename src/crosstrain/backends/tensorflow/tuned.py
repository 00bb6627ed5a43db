"""The `tuned` preset: TensorFlow's operations with no Keras layer around them."""

from dataclasses import replace

import tensorflow as tf

from crosstrain.backends import windows
from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.tensorflow.batch_norm import normalise
from crosstrain.backends.tensorflow.convolutions import by_fourier, by_taps
from crosstrain.backends.tensorflow.layers import (
    Layers,
    conv_input,
    conv_stride,
    native_shape,
    pad_by_number,
    padding_mode,
    uncount_padding,
)
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.models import nodes


class TunedLayers(Layers):
    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        super().__init__(spec, peers)
        full_precision = spec.compute_dtype == spec.dtype
        self._on_onednn = spec.device == "cpu" and full_precision and not spec.xla
        self.variables = {
            name: tf.Variable(
                tf.zeros(native_shape(tensor.shape), spec.dtype), trainable=tensor.is_trainable
            )
            for name, tensor in spec.graph.tensors.items()
        }

    def _read(self, node: nodes.Node, role: str) -> Value:
        return tf.cast(self.variables[f"{node.name}.{role}"], self.spec.compute_dtype)

    def method(self, node: nodes.Conv) -> str:
        return windows.method(node) if self._on_onednn else "direct"

    def forward_parts(
        self, layers: tuple[nodes.Node, ...], parts: list[Value], nows: list[Pass]
    ) -> list[Value]:
        """A layer at a time, so that the parts can share its work and its statistics."""
        for node in layers:
            parts = self._layer(node, parts, nows)
            for x, now in zip(parts, nows, strict=True):
                now.record(node, x)
        return parts

    def _layer(self, node: nodes.Node, parts: list[Value], nows: list[Pass]) -> list[Value]:
        match node:
            case nodes.Residual():
                branches = (
                    self.forward_parts(b, parts, nows) for b in (node.layers, node.shortcut)
                )
                return [main + beside for main, beside in zip(*branches, strict=True)]
            case nodes.BatchNorm() if nows[0].training and not node.frozen:
                return self._batch_norm_in_training(node, parts, nows)
            case nodes.Conv() if (method := self.method(node)) != "direct":
                prepare = by_fourier if method == "fourier" else by_taps
                parts = list(map(prepare(node, self._read(node, "weight")), parts))
                return [self.bias(node, x, nows[0]) for x in parts] if node.bias else parts
        layer = getattr(self, node.kind)
        return [layer(node, x, now) for x, now in zip(parts, nows, strict=True)]

    def _batch_norm_in_training(
        self, node: nodes.BatchNorm, parts: list[Value], nows: list[Pass]
    ) -> list[Value]:
        weight, bias, *stored = (self.variables[f"{node.name}.{role}"] for role in node.tensors)
        wide = [tf.cast(x, self.spec.dtype) for x in parts]
        wide, *seen = normalise(
            node, tf.identity(weight), tf.identity(bias), wide, nows, self.peers
        )
        for kept, new in zip(stored, seen, strict=True):
            kept.assign(node.momentum * kept + (1 - node.momentum) * new)
        return [tf.cast(x, self.spec.compute_dtype) for x in wide]

    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value:
        if self._on_onednn:
            # Left to pad for itself, oneDNN is up to twenty times slower on thin or tiny maps.
            node = replace(node, same=False)
        kernel, strides = self._read(node, "weight"), [1, *[conv_stride(node)] * 2, 1]
        x, padding = conv_input(node, x), padding_mode(node)
        if node.is_depthwise:
            kernel = tf.reshape(kernel, (node.size, node.size, node.groups, -1))
            x = tf.nn.depthwise_conv2d(x, kernel, strides, padding)
        elif node.groups > 1:
            # The CPU has no gradient kernel for a grouped convolution.
            pairs = zip(tf.split(x, node.groups, 3), tf.split(kernel, node.groups, 3), strict=True)
            x = tf.concat([tf.nn.conv2d(*pair, strides, padding) for pair in pairs], 3)
        else:
            x = tf.nn.conv2d(x, kernel, strides, padding)
        return self.bias(node, x, now) if node.bias else x

    def bias(self, node: nodes.Node, x: Value, now: Pass) -> Value:
        return tf.nn.bias_add(x, self._read(node, "bias"))

    def dense(self, node: nodes.Dense, x: Value, now: Pass) -> Value:
        x = tf.matmul(x, self._read(node, "weight"))
        return self.bias(node, x, now) if node.bias else x

    def max_pool(self, node: nodes.MaxPool, x: Value, now: Pass) -> Value:
        x = pad_by_number(node, x, x.dtype.min)
        return tf.nn.max_pool2d(x, node.size, node.stride, padding_mode(node))

    def avg_pool(self, node: nodes.AvgPool, x: Value, now: Pass) -> Value:
        x = pad_by_number(node, x)
        return uncount_padding(
            node, tf.nn.avg_pool2d(x, node.size, node.stride, padding_mode(node))
        )

    def batch_norm(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        return self.composed_batch_norm(node, x, now)

    def relu(self, node: nodes.Relu, x: Value, now: Pass) -> Value:
        return tf.nn.relu(x)

    def relu6(self, node: nodes.Relu6, x: Value, now: Pass) -> Value:
        return tf.nn.relu6(x)

    def global_avg_pool(self, node: nodes.GlobalAvgPool, x: Value, now: Pass) -> Value:
        return tf.reduce_mean(x, (1, 2))

    def flatten(self, node: nodes.Flatten, x: Value, now: Pass) -> Value:
        if len(node.in_shape) == 1:
            return x
        return tf.reshape(tf.transpose(x, (0, 3, 1, 2)), (-1, *node.out_shape))
