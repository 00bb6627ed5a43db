"""Layers with a weight and a bias."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import ValidatorFunctionWrapHandler, WrapValidator, model_validator

from crosstrain.graph.graph import Init
from crosstrain.graph.operations import Shape
from crosstrain.models.layer import LAYOUT, Layer, LayerBuilder
from crosstrain.models.layers.pools import Padding, window_pads
from crosstrain.sections import Count, NonNegative, Positive, Section, expecting

# Of a standard normal that is cut at two deviations.
_DEVIATION_AFTER_CUT = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2))
)


class VarianceScaling(Section):
    scale: Positive = 1.0
    mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in"


class Distribution(Section):
    normal: NonNegative | None = None
    """The standard deviation."""
    truncated_normal: NonNegative | None = None
    """The standard deviation before the cut at two of them."""
    variance_scaling: VarianceScaling | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of normal, truncated_normal and variance_scaling")
        return self


def _parse_init(raw: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(raw, dict):
        return Distribution.model_validate(raw)
    if not isinstance(raw, Distribution) and raw not in ("glorot_uniform", "he_normal"):
        raise ValueError(
            f"expected glorot_uniform, he_normal or a mapping such as {{normal: 0.1}}, not {raw!r}"
        )
    return handler(raw)


class Weighted(Layer):
    bias: bool = True
    l2: NonNegative = 0.0
    """Adds l2 × the sum of squares of the weight to the training loss."""
    init: Annotated[
        Literal["glorot_uniform", "he_normal"] | Distribution, WrapValidator(_parse_init)
    ] = "glorot_uniform"

    def parameters(self, builder: LayerBuilder, shape: Shape) -> list[str]:
        """`shape` is the weight's: outputs, inputs, and then a kernel's height and width."""
        weight = builder.parameter("weight", shape, "weight", self._init_of(shape), self.l2)
        return (
            [weight, builder.parameter("bias", shape[:1], "bias", 0.0)] if self.bias else [weight]
        )

    def _init_of(self, shape: Shape) -> Init:
        init = self.init
        fan_in, fan_out = (count * math.prod(shape[2:]) for count in (shape[1], shape[0]))
        if init == "glorot_uniform":
            return Init("uniform", math.sqrt(6 / (fan_in + fan_out)))
        if init == "he_normal":
            init = Distribution(variance_scaling=VarianceScaling(scale=2, mode="fan_in"))
        if init.normal is not None:
            return Init("normal", init.normal)
        if init.truncated_normal is not None:
            return Init("truncated_normal", init.truncated_normal)
        assert init.variance_scaling
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        deviation = math.sqrt(init.variance_scaling.scale / fans[init.variance_scaling.mode])
        return Init("truncated_normal", deviation / _DEVIATION_AFTER_CUT)


class Conv(Weighted):
    kind = "conv"
    filters: Annotated[Count | Literal["classes"], expecting("a number or classes")]
    kernel: Count
    stride: Count = 1
    padding: Padding = "valid"
    dilation: Count = 1
    """The distance between the kernel's taps."""
    groups: Annotated[Count | Literal["depthwise"], expecting("a number or depthwise")] = 1

    def build(self, builder: LayerBuilder, x: str) -> str:
        channels = builder.image_shape(x)[2]
        filters = builder.classes if self.filters == "classes" else self.filters
        span = (self.kernel - 1) * self.dilation + 1
        pads = window_pads(builder, x, span, self.stride, self.padding)
        groups = channels if self.groups == "depthwise" else self.groups
        if channels % groups or filters % groups:
            counts = f"{channels} channels and its {filters} filters"
            builder.refuse(f"{groups} groups must divide both the {counts}")
        shape = (filters, channels // groups, self.kernel, self.kernel)
        return builder.conv2d(
            x,
            *self.parameters(builder, shape),
            strides=(self.stride, self.stride),
            pads=pads,
            dilations=(self.dilation, self.dilation),
            groups=groups,
            layout=LAYOUT,
            kernel_layout="OIHW",
        )


class Dense(Weighted):
    kind = "dense"
    units: Annotated[Count | Literal["classes"], expecting("a number or classes")]

    def build(self, builder: LayerBuilder, x: str) -> str:
        if len(builder.shape(x)) not in (2, 3):
            builder.refuse("put flatten or global_avg_pool before it")
        units = builder.classes if self.units == "classes" else self.units
        parameters = self.parameters(builder, (units, builder.shape(x)[-1]))
        return builder.linear(x, *parameters, weight_layout="OI")
