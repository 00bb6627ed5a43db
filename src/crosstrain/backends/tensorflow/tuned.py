"""The `tuned` preset: TensorFlow's operations with no Keras layer around them."""

import tensorflow as tf

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.protocol import Blueprint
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
from crosstrain.model import nodes


class TunedLayers(Layers):
    def __init__(self, blueprint: Blueprint, peers: Peers) -> None:
        super().__init__(blueprint, peers)
        self.variables = {
            name: tf.Variable(
                tf.zeros(native_shape(tensor.shape), blueprint.dtype), trainable=tensor.is_trainable
            )
            for name, tensor in blueprint.graph.tensors.items()
        }

    def _read(self, node: nodes.Node, role: str) -> Value:
        return tf.cast(self.variables[f"{node.name}.{role}"], self.blueprint.compute_dtype)

    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value:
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
        if len(node.takes) == 1:
            return x
        return tf.reshape(tf.transpose(x, (0, 3, 1, 2)), (-1, *node.gives))
