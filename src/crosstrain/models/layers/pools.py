"""Layers that make an image smaller, or a vector of it."""

from typing import Annotated, Literal

from crosstrain.graph.operations import BATCH, Pads, same_pads
from crosstrain.models.layer import LAYOUT, Layer, LayerBuilder
from crosstrain.sections import Count, Natural, expecting

Padding = Annotated[Literal["valid", "same"] | Natural, expecting("valid, same or a number")]


def window_pads(builder: LayerBuilder, x: str, size: int, stride: int, padding: Padding) -> Pads:
    area = builder.image_shape(x)[:2]
    if padding == "same":
        return same_pads(area, (size, size), (stride, stride))
    pad = 0 if padding == "valid" else padding
    if min(area) + 2 * pad < size:
        builder.refuse(
            f"its {size}×{size} window does not fit; use a smaller one, padding: same, or fewer "
            "strides before it"
        )
    return pad, pad, pad, pad


class Pool(Layer):
    size: Count
    stride: Count | None = None
    """Defaults to `size`."""
    padding: Padding = "valid"

    def build(self, builder: LayerBuilder, x: str) -> str:
        size, stride = self.size, self.stride or self.size
        pads = window_pads(builder, x, size, stride, self.padding)
        if max(pads) >= size:
            builder.refuse("its padding must be smaller than its size")
        window = {"size": (size, size), "strides": (stride, stride), "pads": pads}
        return builder.node(self.kind, x, **window, layout=LAYOUT)


class MaxPool(Pool):
    kind = "max_pool"


class AvgPool(Pool):
    kind = "avg_pool"


class GlobalAvgPool(Layer):
    kind = "global_avg_pool"

    def build(self, builder: LayerBuilder, x: str) -> str:
        builder.image_shape(x)
        return builder.global_avg_pool(x, layout=LAYOUT)


class Flatten(Layer):
    kind = "flatten"

    def build(self, builder: LayerBuilder, x: str) -> str:
        if len(builder.shape(x)) == len(LAYOUT):
            return builder.flatten(x, layout=LAYOUT)
        return builder.identity(x) if len(builder.shape(x)) == 2 else builder.shaped(x, BATCH, None)
