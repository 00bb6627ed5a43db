"""The `tuned` preset: Paddle's quicker operations in place of its slow ones."""

import paddle
from paddle.nn import functional

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.paddle.stock import StockLayers
from crosstrain.model import nodes


class TunedLayers(StockLayers):
    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value:
        weight = self.variables[f"{node.name}.weight"]
        x = functional.conv2d(x, weight, None, node.stride, list(node.pads), groups=node.groups)
        return self.bias(node, x, now) if node.bias else x

    def bias(self, node: nodes.Node, x: Value, now: Pass) -> Value:
        bias = self.variables[f"{node.name}.bias"].reshape([-1, 1])
        if self.blueprint.device == "gpu":
            return x + bias.reshape([-1, 1, 1]).astype(x.dtype)
        # A broadcast add can cost more than the convolution. Products with ones are quick.
        plane = bias @ paddle.ones([1, node.gives[0] * node.gives[1]], bias.dtype)
        whole = paddle.ones([x.shape[0], 1], bias.dtype) @ plane.reshape([1, -1])
        return x + whole.reshape(x.shape)

    def max_pool(self, node: nodes.MaxPool, x: Value, now: Pass) -> Value:
        top, bottom, left, right = node.pads
        if self.blueprint.device == "gpu" or (top, left) != (bottom, right):
            return super().max_pool(node, x, now)
        # The kernel that also returns a mask is twice as quick, but pads both sides alike.
        return functional.max_pool2d(x, node.size, node.stride, [top, left], return_mask=True)[0]
