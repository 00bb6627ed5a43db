"""A model as a study describes it: its layers, their names, and its graph."""

import importlib
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.graph.graph import OUTPUTS, Graph, Input
from crosstrain.graph.operations import Shape, describe_shape, order_of
from crosstrain.models import layers as layer_modules
from crosstrain.models.layer import LAYOUT, Importer, Layer, LayerBuilder, NamedLayer, walk
from crosstrain.models.layers.imported import Imported
from crosstrain.models.resnets import resnet_layers
from crosstrain.sections import FilePath, Section, expecting


class Residual(Layer):
    kind = "residual"
    layers: "Layers"
    shortcut: "Layers" = ()

    def branches(self, name: str) -> dict[str, Iterable[Layer]]:
        return {key: [each.layer for each in getattr(self, key)] for key in ("layers", "shortcut")}

    def build(self, builder: LayerBuilder, x: str) -> str:
        both = builder.branch("layers", x), builder.branch("shortcut", x)
        main, beside = (describe_shape(builder.shape(each)) for each in both)
        if main != beside:
            builder.refuse(
                f"its layers give {main} and its shortcut {beside}, which cannot be added"
            )
        return builder.add(*both)


class ResNet(Layer):
    pretrained: Annotated[
        bool | FilePath,
        Field(union_mode="left_to_right"),
        expecting("true, false or a safetensors file"),
    ] = False
    """`true` fetches timm's ImageNet weights; a path names a local copy of them."""

    @classmethod
    def default_name(cls, unnamed: Counter[str]) -> str:
        return "backbone"

    def branches(self, name: str) -> dict[str, Iterable[Layer]]:
        return {"layers": [Entry.model_validate(e).layer for e in resnet_layers(self.kind, name)]}

    def build(self, builder: LayerBuilder, x: str) -> str:
        if self.pretrained and builder.shape(x)[3:] != (3,):
            builder.refuse("pretrained weights need images with 3 channels")
        return builder.branch("layers", x)


class ResNet18(ResNet):
    kind = "resnet18"


class ResNet50(ResNet):
    kind = "resnet50"


def _kinds(base: type[Layer]) -> Iterator[tuple[str, type[Layer]]]:
    for each in base.__subclasses__():
        if "kind" in vars(each):
            yield each.kind, each
        yield from _kinds(each)


for _module in pkgutil.iter_modules(layer_modules.__path__):
    importlib.import_module(f"{layer_modules.__name__}.{_module.name}")
KINDS = dict(sorted(_kinds(Layer)))


# These are layers in their own right, however like one of ours they are spelt.
_OF_FRAMEWORKS = (
    *("elu", "selu", "celu", "prelu", "rrelu", "glu", "mish", "softplus"),
    *("hardsigmoid", "hardtanh", "groupnorm", "instancenorm", "rmsnorm"),
    *("convtranspose", "attention", "embedding"),
)


def _advice(kind: str) -> str:
    if (word := kind.lower().replace("_", "")) in ("softmax", "logsoftmax"):
        return "leave it out, since the loss takes logits, and predictions come as probabilities"
    if word in _OF_FRAMEWORKS:
        return "write the model in PyTorch, Keras, Paddle or Flax, and import it: docs/importing.md"
    return suggest(kind, KINDS)


class _Entry(Section):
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
        if kind not in KINDS:
            raise ValueError(f'unknown layer "{kind}"; {_advice(str(kind))}')
        return {kind: {} if options is None else options}

    @property
    def layer(self) -> Layer:
        return next(layer for _, layer in self if layer is not None)


if TYPE_CHECKING:
    Entry = _Entry
else:
    Entry = create_model(
        "Entry",
        __base__=_Entry,
        __doc__="One layer: a mapping with a single key, its kind.",
        **{kind: (layer | None, None) for kind, layer in KINDS.items()},
    )
Layers = tuple[
    Annotated[Entry, BeforeValidator(lambda raw: raw, json_schema_input_type=str | Entry)], ...
]


class Model(Section):
    layers: Annotated[Layers, Field(min_length=1)]


@cache
def name_layers(model: Model) -> tuple[NamedLayer, ...]:
    layers, seen = _name((each.layer for each in model.layers), "layers", Counter()), set()
    for layer in walk(layers):
        if layer.name in seen:
            raise CrosstrainError(f'{layer.place}: two layers are named "{layer.name}"; rename one')
        seen.add(layer.name)
    return layers


def _name(layers: Iterable[Layer], parent: str, unnamed: Counter[str]) -> tuple[NamedLayer, ...]:
    named = []
    for position, layer in enumerate(layers):
        name, place = layer.name or layer.default_name(unnamed), f"{parent}[{position}]"
        branches = {
            option: _name(inner, f"{place}.{layer.kind}.{option}", unnamed)
            for option, inner in layer.branches(name).items()
        }
        named.append(NamedLayer(name, layer, place, branches))
    return tuple(named)


def imported_layers(model: Model) -> dict[str, Imported]:
    return {e.name: e.layer for e in walk(name_layers(model)) if isinstance(e.layer, Imported)}


def matching(model: Model, globs: Iterable[str], place: str) -> frozenset[str]:
    """List the layers that match a glob, and those inside a residual block or a ResNet that does.

    Only an import knows its modules, so `matching_tensors` judges a glob that may be meant for one.
    """
    layers = list(walk(name_layers(model)))
    names: set[str] = set()
    for glob in globs:
        matches = [each for each in layers if each.name == glob or fnmatchcase(each.name, glob)]
        if not (matches or imported_layers(model)):
            hint = suggest(glob, [layer.name for layer in layers])
            raise CrosstrainError(f'{place}: "{glob}" matches no layer; {hint}')
        names.update(layer.name for layer in walk(matches))
    return frozenset(names)


def is_covered(tensor: str, globs: Iterable[str]) -> bool:
    """Say whether a glob matches an imported tensor, or a module that it is inside."""
    names = [tensor[: end.start()] for end in re.finditer(r"[./]|$", tensor)]
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)


def matching_tensors(model: Model, graph: Graph, globs: Iterable[str], place: str) -> set[str]:
    found: set[str] = set()
    for glob in globs:
        layers = matching(model, [glob], place)
        own = {
            name
            for name, each in graph.parameters.items()
            if each.layer in layers
            or (each.init.distribution == "imported" and is_covered(name, [glob, *layers]))
        }
        if not (own or layers):
            hint = suggest(glob, sorted({each.layer for each in graph.parameters.values()}))
            raise CrosstrainError(f'{place}: "{glob}" matches no layer or tensor; {hint}')
        found |= own
    return found


def build_graph(
    model: Model,
    source: Input,
    outputs: int,
    frozen: frozenset[str],
    place: str,
    importer: Importer | None = None,
    is_padded: bool = False,
) -> Graph:
    if source.kind == "tokens" and not isinstance(model.layers[0].layer, Imported):
        raise CrosstrainError(
            f"{place}.layers[0]: only an imported model takes tokens; start with one, as in "
            "`torch: {call: model.py:Net}` or `huggingface: {model: NAME}`"
        )
    builder = LayerBuilder(outputs, frozen, place, importer, is_padded)
    x = builder.declare(source)
    if not isinstance(model.layers[0].layer, Imported):
        builder.layer = name_layers(model)[0].name
        x = x if source.dtype == "float" else builder.cast(x, dtype="float")
        if source.kind != "image" and _has_channels_first(source.shape):
            x = builder.transpose(x, order=order_of("NCHW", LAYOUT))
    return builder.finish({OUTPUTS: builder.chain(name_layers(model), x)} | builder.further_outputs)


def _has_channels_first(shape: Shape) -> bool:
    """PyTorch's and Paddle's datasets give images so, and typed layers take them channels last."""
    return len(shape) == len(LAYOUT) and shape[1] in (1, 3) and shape[3] not in (1, 3)


def model_files(model: Model) -> list[tuple[str, Path]]:
    """List the files that a model's imported layers name, each with its place in the study."""
    return [(f"models: {f}", f) for each in imported_layers(model).values() for f in each.files]
