"""Layers that take each value by itself."""

from crosstrain.graph.graph import Input
from crosstrain.models.layer import Layer, LayerBuilder
from crosstrain.sections import ShareBelowOne


class Activation(Layer):
    def build(self, builder: LayerBuilder, x: str) -> str:
        return builder.node(self.kind, x)


class Relu(Activation):
    kind = "relu"


class Relu6(Activation):
    kind = "relu6"


class Dropout(Layer):
    kind = "dropout"
    rate: ShareBelowOne

    def build(self, builder: LayerBuilder, x: str) -> str:
        if not self.rate:
            return builder.identity(x)
        mask = Input(f"dropout/{builder.layer}", builder.shape(x), "uint8", "mask")
        return builder.dropout(x, builder.declare(mask), rate=self.rate)
