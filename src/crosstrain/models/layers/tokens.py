"""Layers that make one vector of a sequence of tokens, such as a transformer gives."""

from crosstrain.graph.graph import INPUTS, PADDING
from crosstrain.graph.operations import BATCH, Shape
from crosstrain.models.layer import Layer, LayerBuilder


def _token_shape(builder: LayerBuilder, x: str) -> Shape:
    if len(builder.shape(x)) != 3:
        builder.refuse("it needs a sequence of tokens")
    return builder.shape(x)[1:]


class TokenMean(Layer):
    kind = "token_mean"

    def build(self, builder: LayerBuilder, x: str) -> str:
        length, _ = _token_shape(builder, x)
        if not builder.is_padded:
            return builder.mean(x, axes=(1,))
        if builder.shape(INPUTS) != (BATCH, length):
            builder.refuse("it needs one vector for each token of the text, to leave padding out")
        is_text = builder.less(builder.constant([[PADDING]], "int"), INPUTS)
        shares = builder.reshape(builder.cast(is_text, dtype="float"), shape=(BATCH, length, 1))
        shares = builder.divide(shares, builder.sum(shares, axes=(1,), keep=True))
        return builder.sum(builder.multiply(x, shares), axes=(1,))


class FirstToken(Layer):
    kind = "first_token"

    def build(self, builder: LayerBuilder, x: str) -> str:
        _, width = _token_shape(builder, x)
        return builder.reshape(builder.slice(x, axis=1, start=0, stop=1), shape=(BATCH, width))
