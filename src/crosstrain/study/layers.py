"""Models as a study describes them."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from crosstrain.errors import suggest
from crosstrain.sections import (
    Count,
    FilePath,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    ShareBelowOne,
)


def expecting(description: str) -> WrapValidator:
    """Give a union one message, where pydantic would give one for each of its members."""

    def validate(raw: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(raw)
        except ValidationError:
            raise ValueError(f"expected {description}, not {raw!r}") from None

    return WrapValidator(validate)


Padding = Annotated[Literal["valid", "same"] | Natural, expecting("valid, same or a number")]
LayerName = Annotated[str, Field(min_length=1, max_length=200)]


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


NAMED_INITS = ("glorot_uniform", "he_normal")


def _parse_init(raw: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(raw, dict):
        return Distribution.model_validate(raw)
    if not isinstance(raw, Distribution) and raw not in NAMED_INITS:
        raise ValueError(
            f"expected glorot_uniform, he_normal or a mapping such as {{normal: 0.1}}, not {raw!r}"
        )
    return handler(raw)


Init = Annotated[Literal["glorot_uniform", "he_normal"] | Distribution, WrapValidator(_parse_init)]


class Options(Section):
    name: LayerName | None = None
    """Defaults to `<kind><n>`."""


class WeightedOptions(Options):
    bias: bool = True
    l2: NonNegative = 0.0
    """Adds l2 × the sum of squares of the weight to the training loss."""
    init: Init = "glorot_uniform"


class ConvOptions(WeightedOptions):
    filters: Count
    kernel: Count
    stride: Count = 1
    padding: Padding = "valid"
    groups: Annotated[Count | Literal["depthwise"], expecting("a number or depthwise")] = 1


class DenseOptions(WeightedOptions):
    units: Annotated[Count | Literal["classes"], expecting("a number or classes")]


class PoolOptions(Options):
    size: Count
    stride: Count | None = None
    """Defaults to `size`."""
    padding: Padding = "valid"


class BatchNormOptions(Options):
    momentum: Share = 0.9
    epsilon: Positive = 1e-5


class DropoutOptions(Options):
    rate: ShareBelowOne


class ResidualOptions(Options):
    layers: "Layers"
    shortcut: "Layers" = ()


class ResNetOptions(Options):
    pretrained: Annotated[
        bool | FilePath,
        Field(union_mode="left_to_right"),
        expecting("true, false or a safetensors file"),
    ] = False
    """`true` fetches timm's ImageNet weights; a path names a local copy of them."""


class Layer(Section):
    """One layer: a mapping with a single key, its kind."""

    conv: ConvOptions | None = None
    dense: DenseOptions | None = None
    max_pool: PoolOptions | None = None
    avg_pool: PoolOptions | None = None
    batch_norm: BatchNormOptions | None = None
    dropout: DropoutOptions | None = None
    relu: Options | None = None
    relu6: Options | None = None
    global_avg_pool: Options | None = None
    flatten: Options | None = None
    residual: ResidualOptions | None = None
    resnet18: ResNetOptions | None = None
    resnet50: ResNetOptions | None = None

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        if isinstance(raw, str):
            raw = {raw: None}
        if not isinstance(raw, dict):
            return raw
        if len(raw) != 1:
            raise ValueError(
                "a layer is one kind with its options under it, as in `- conv: {filters: 8, "
                f"kernel: 3}}`, but this one has the keys {list(raw)}; check the indentation"
            )
        ((kind, options),) = raw.items()
        if kind not in cls.model_fields:
            raise ValueError(f'unknown layer "{kind}"; {suggest(str(kind), cls.model_fields)}')
        return {kind: {} if options is None else options}

    @property
    def kind(self) -> str:
        return next(kind for kind, options in self if options is not None)

    @property
    def options(self) -> Options:
        options: Options = getattr(self, self.kind)
        return options


Layers = tuple[
    Annotated[Layer, BeforeValidator(lambda raw: raw, json_schema_input_type=str | Layer)], ...
]


class Model(Section):
    layers: Annotated[Layers, Field(min_length=1)]


def default_layer_name(kind: str, unnamed: Counter[str]) -> str:
    """Name the next unnamed layer of a kind, and count it in `unnamed`."""
    if kind.startswith("resnet"):
        return "backbone"
    unnamed[kind] += 1
    return f"{kind}{unnamed[kind]}"
