"""The `tuned` preset on a GPU: Paddle's own kernels, with a bias that can follow its pool."""

from paddle.nn import functional

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.paddle.stock import StockLayers
from crosstrain.models import nodes


class TunedLayers(StockLayers):
    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value:
        weight = self.variables[f"{node.name}.weight"]
        x = functional.conv2d(x, weight, None, node.stride, list(node.pads), groups=node.groups)
        return self.bias(node, x, now) if node.bias else x

    def bias(self, node: nodes.Node, x: Value, now: Pass) -> Value:
        return x + self.variables[f"{node.name}.bias"].reshape([-1, 1, 1]).astype(x.dtype)
