"""The `stock` preset: Paddle's own layers."""

from typing import Any

import paddle
from paddle import nn

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.paddle.layers import Layers
from crosstrain.backends.paddle.peers import Peers
from crosstrain.models import nodes

_ATTRIBUTES = {"running_mean": "_mean", "running_var": "_variance"}


class StockLayers(Layers):
    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        super().__init__(spec, peers)
        paddle.set_default_dtype(spec.dtype)
        self._paddle = {node.name: _paddle_layer(node) for node in nodes.walk(spec.graph.nodes)}
        self.variables = {}
        for name, tensor in spec.graph.tensors.items():
            layer = self._paddle[tensor.node.name]
            self.variables[name] = getattr(layer, _ATTRIBUTES.get(tensor.role, tensor.role))
            self.variables[name].stop_gradient = not tensor.is_trainable

    def _call(self, node: Any, x: Value, now: Pass) -> Value:
        return self._paddle[node.name](x)

    conv = dense = max_pool = relu = relu6 = flatten = _call

    def avg_pool(self, node: nodes.AvgPool, x: Value, now: Pass) -> Value:
        if self.spec.dtype != "float64":
            return self._call(node, x, now)
        # The pooling kernel's gradient divides in float32, so parity sums by convolution.
        ones = paddle.ones([x.shape[1], 1, node.size, node.size], x.dtype)
        sums, counts = (
            nn.functional.conv2d(each, ones, None, node.stride, list(node.pads), groups=x.shape[1])
            for each in (x, paddle.ones_like(x[:1]))
        )
        return sums / counts

    def global_avg_pool(self, node: nodes.GlobalAvgPool, x: Value, now: Pass) -> Value:
        return x.mean([2, 3]) if self.spec.dtype == "float64" else self._call(node, x, now)


def _paddle_layer(node: nodes.Node) -> Any:
    if isinstance(node, nodes.Windowed):
        window = (node.size, node.stride, list(node.pads))
    if isinstance(node, nodes.Weighted):
        ends, bias = (node.in_shape[-1], node.out_shape[-1]), None if node.bias else False
    match node:
        case nodes.Conv():
            return nn.Conv2D(*ends, *window, groups=node.groups, bias_attr=bias)
        case nodes.Dense():
            return nn.Linear(*ends, bias_attr=bias)
        case nodes.MaxPool():
            return nn.MaxPool2D(*window)
        case nodes.AvgPool():
            return nn.AvgPool2D(*window, exclusive=True)
        case nodes.BatchNorm():
            return nn.BatchNorm2D(node.in_shape[-1])
        case nodes.Relu():
            return nn.ReLU()
        case nodes.Relu6():
            return nn.ReLU6()
        case nodes.GlobalAvgPool():
            return nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten())
        case nodes.Flatten():
            return nn.Flatten()
    return None
