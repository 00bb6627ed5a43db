"""The `stock` preset: Keras's own layers."""

from dataclasses import replace
from typing import Any, TypeVar

import keras

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.tensorflow.layers import (
    Layers,
    conv_input,
    conv_stride,
    pad_by_number,
    padding_mode,
    uncount_padding,
)
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.models import nodes

AnyNode = TypeVar("AnyNode", bound=nodes.Node)


class StockLayers(Layers):
    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        super().__init__(spec, peers)
        policy = "float32" if spec.precision == "tf32" else spec.precision
        # Some of Keras's operations compute in this type whatever their layer's is.
        keras.config.set_floatx(spec.dtype)
        self._keras = {}
        self.variables = {}
        for node in nodes.walk(spec.nodes):
            node = _as_keras_has_it(node)
            if (layer := _keras_layer(node, policy)) is not None:
                layer.build((None, *_padded_shape(node)))
                self._keras[node.name] = layer
                for role, variable in zip(node.tensors, layer.weights, strict=True):
                    self.variables[f"{node.name}.{role}"] = variable.value

    def _call(self, node: nodes.Node, x: Value, now: Pass) -> Value:
        return self._keras[node.name](x)

    dense = relu = relu6 = global_avg_pool = flatten = _call

    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value:
        return self._call(node, conv_input(_as_keras_has_it(node), x), now)

    def max_pool(self, node: nodes.MaxPool, x: Value, now: Pass) -> Value:
        return self._call(node, pad_by_number(node, x, x.dtype.min), now)

    def avg_pool(self, node: nodes.AvgPool, x: Value, now: Pass) -> Value:
        return uncount_padding(node, self._call(node, pad_by_number(node, x), now))

    def batch_norm(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        if self.peers.size > 1:
            return self.composed_batch_norm(node, x, now)
        return self._keras[node.name](x, training=now.training and not node.frozen)


def _as_keras_has_it(node: AnyNode) -> AnyNode:
    """A user of Keras would write a padding that keeps the size as "same", which is quicker."""
    if (
        isinstance(node, nodes.Conv)
        and node.stride == 1
        and set(node.pads) == {(node.size - 1) / 2}
    ):
        return replace(node, same=True)
    return node


def _padded_shape(node: nodes.Node) -> nodes.Shape:
    """Keras refuses a window that is larger than the input it was built for."""
    if not isinstance(node, nodes.Windowed) or node.same:
        return node.in_shape
    (height, width, channels), pads = node.in_shape, node.pads
    return height + pads.top + pads.bottom, width + pads.left + pads.right, channels


def _keras_layer(node: nodes.Node, dtype: str) -> Any:
    layers = keras.layers
    if isinstance(node, nodes.Windowed):
        stride = conv_stride(node) if isinstance(node, nodes.Conv) else node.stride
        window = {"strides": stride, "padding": padding_mode(node).lower(), "dtype": dtype}
    match node:
        case nodes.Conv() if node.is_depthwise:
            multiplier = node.out_shape[-1] // node.groups
            return layers.DepthwiseConv2D(
                node.size, depth_multiplier=multiplier, use_bias=node.bias, **window
            )
        case nodes.Conv():
            filters = node.out_shape[-1]
            return layers.Conv2D(
                filters, node.size, groups=node.groups, use_bias=node.bias, **window
            )
        case nodes.Dense():
            return layers.Dense(node.out_shape[0], use_bias=node.bias, dtype=dtype)
        case nodes.MaxPool():
            return layers.MaxPooling2D(node.size, **window)
        case nodes.AvgPool():
            return layers.AveragePooling2D(node.size, **window)
        case nodes.BatchNorm():
            return layers.BatchNormalization(
                momentum=node.momentum, epsilon=node.epsilon, dtype=dtype
            )
        case nodes.Relu() | nodes.Relu6():
            return layers.Activation(node.kind, dtype=dtype)
        case nodes.GlobalAvgPool():
            return layers.GlobalAveragePooling2D(dtype=dtype)
        case nodes.Flatten():
            # Keras would flatten with the channels last.
            turn = [layers.Permute((3, 1, 2), dtype=dtype)] if len(node.in_shape) == 3 else []
            return keras.Sequential([*turn, layers.Flatten(dtype=dtype)])
    return None
