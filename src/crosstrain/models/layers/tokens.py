"""Layers that make one vector of a sequence of tokens, such as a vision transformer gives."""

from crosstrain.graph.operations import BATCH, Shape
from crosstrain.models.layer import Layer, LayerBuilder


def _token_shape(builder: LayerBuilder, x: str) -> Shape:
    if len(builder.shape(x)) != 3:
        builder.refuse("it needs a sequence of tokens")
    return builder.shape(x)[1:]


class TokenMean(Layer):
    kind = "token_mean"

    def build(self, builder: LayerBuilder, x: str) -> str:
        _token_shape(builder, x)
        return builder.mean(x, axes=(1,))


class FirstToken(Layer):
    kind = "first_token"

    def build(self, builder: LayerBuilder, x: str) -> str:
        _, width = _token_shape(builder, x)
        return builder.reshape(builder.slice(x, axis=1, start=0, stop=1), shape=(BATCH, width))
