"""A fixed change of units, which lets a network with outputs near 1 predict prices or years."""

from crosstrain.models.layer import Layer, LayerBuilder, as_float32
from crosstrain.sections import Number


class Rescale(Layer):
    """x × scale + offset."""

    kind = "rescale"
    scale: Number = 1.0
    offset: Number = 0.0

    def build(self, builder: LayerBuilder, x: str) -> str:
        scale, offset = (builder.constant(as_float32(each)) for each in (self.scale, self.offset))
        return builder.add(builder.multiply(x, scale), offset)
