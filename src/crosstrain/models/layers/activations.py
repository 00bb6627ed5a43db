"""Layers that take each value by itself."""

from crosstrain.graph.graph import Input
from crosstrain.models.layer import Layer, LayerBuilder, as_float32
from crosstrain.sections import NonNegative, ShareBelowOne


class Activation(Layer):
    def build(self, builder: LayerBuilder, x: str) -> str:
        return builder.node(self.kind, x)


class Relu(Activation):
    kind = "relu"


class Relu6(Activation):
    kind = "relu6"


class Sigmoid(Activation):
    kind = "sigmoid"


class Tanh(Activation):
    kind = "tanh"


class Silu(Activation):
    kind = "silu"


class HardSwish(Activation):
    kind = "hard_swish"


class Gelu(Layer):
    kind = "gelu"
    approximate: bool = False
    """Use the form with tanh."""

    def build(self, builder: LayerBuilder, x: str) -> str:
        return builder.gelu(x, approximate=self.approximate)


class LeakyRelu(Layer):
    kind = "leaky_relu"
    slope: NonNegative = 0.01

    def build(self, builder: LayerBuilder, x: str) -> str:
        return builder.leaky_relu(x, slope=as_float32(self.slope))


class Dropout(Layer):
    kind = "dropout"
    rate: ShareBelowOne

    def build(self, builder: LayerBuilder, x: str) -> str:
        if not self.rate:
            return builder.identity(x)
        mask = Input(f"dropout/{builder.layer}", builder.shape(x), "uint8", "mask")
        return builder.dropout(x, builder.declare(mask), rate=self.rate)
