"""Name a model's layers, expand its ResNets, and match globs. None of this needs the data."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.models.resnets import resnet_layers
from crosstrain.study.layers import (
    Layer,
    Model,
    Options,
    ResidualOptions,
    ResNetOptions,
    default_layer_name,
)


@dataclass(frozen=True)
class NamedLayer:
    name: str
    kind: str
    options: Options
    place: str
    """Where the study has it, such as `layers[3]`."""
    layers: tuple["NamedLayer", ...] = ()
    shortcut: tuple["NamedLayer", ...] = ()


@cache
def name_layers(model: Model) -> tuple[NamedLayer, ...]:
    layers = _name(model.layers, "layers", Counter())
    seen = set()
    for layer in walk(layers):
        if layer.name in seen:
            raise CrosstrainError(f'{layer.place}: two layers are named "{layer.name}"; rename one')
        seen.add(layer.name)
    return layers


def _name(layers: Iterable[Layer], parent: str, unnamed: Counter[str]) -> tuple[NamedLayer, ...]:
    named = []
    for position, layer in enumerate(layers):
        options, place = layer.options, f"{parent}[{position}]"
        name = options.name or default_layer_name(layer.kind, unnamed)
        inner: tuple[NamedLayer, ...] = ()
        shortcut: tuple[NamedLayer, ...] = ()
        if isinstance(options, ResidualOptions):
            inner = _name(options.layers, f"{place}.residual.layers", unnamed)
            shortcut = _name(options.shortcut, f"{place}.residual.shortcut", unnamed)
        elif isinstance(options, ResNetOptions):
            inner = _name(resnet_layers(layer.kind, name), f"{place}.{layer.kind}", unnamed)
        named.append(NamedLayer(name, layer.kind, options, place, inner, shortcut))
    return tuple(named)


def walk(layers: Iterable[NamedLayer]) -> Iterator[NamedLayer]:
    for layer in layers:
        yield layer
        yield from walk(layer.layers + layer.shortcut)


def matching(model: Model, globs: Iterable[str], place: str) -> frozenset[str]:
    """The layers that match a glob, and those inside a residual block or a ResNet that does."""
    layers = list(walk(name_layers(model)))
    names: set[str] = set()
    for glob in globs:
        matches = [each for each in layers if each.name == glob or fnmatchcase(each.name, glob)]
        if not matches:
            hint = suggest(glob, [layer.name for layer in layers])
            raise CrosstrainError(f'{place}: "{glob}" matches no layer; {hint}')
        names.update(layer.name for layer in walk(matches))
    return frozenset(names)
