"""A run's layers: where each lies in the port, and how an imported one is made again."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import OWN_LOSS, Graph
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Original
from crosstrain.models.layer import NamedLayer
from crosstrain.models.model import Model, Residual, ResNet, imported_layers, name_layers
from crosstrain.objectives import objective_of
from crosstrain.port.program import Module, Path
from crosstrain.port.source.run_files import RunSpec
from crosstrain.stages.export_original import own_imports

Modules = tuple[Module, ...]
_RESNETS = {"resnet18": ("ResNet18", "BasicBlock"), "resnet50": ("ResNet50", "Bottleneck")}


def own_layers(model: Model) -> list[NamedLayer]:
    """List the outermost layers, but for the identity that a study adds to trace a loss with."""
    added = imported_layers(model).keys() - own_imports(model).keys()
    return [each for each in name_layers(model) if each.name not in added]


def modules_of(model: Model) -> dict[str, Modules]:
    """Give the modules round each layer, and then its own. A lone import is the port's root."""
    found: dict[str, Modules] = dict.fromkeys(imported_layers(model), ())
    layers = own_layers(model)
    if len(layers) > 1 or layers[0].name not in found:
        found.update(_placed(layers, (), None))
    return found


def _placed(
    layers: Sequence[NamedLayer], outer: Modules, unnamed: Counter[str] | None
) -> Iterator[tuple[str, Modules]]:
    """Inside a block, `unnamed` counts afresh, so that all blocks have the same attributes."""
    above = outer[-1].path if outer else ()
    blocks = [e.name for e in layers if isinstance(e.layer, Residual) and not e.layer.name]
    for each in layers:
        name: Path = (each.name.removeprefix(".".join((*above, ""))),)
        if each.name in blocks and len(blocks) > 1:
            name = ("blocks", str(blocks.index(each.name)))
        elif unnamed is not None and not each.layer.name:
            name = (each.layer.default_name(unnamed),)
        if isinstance(each.layer, ResNet):
            kind, block = _RESNETS[each.layer.kind]
            yield from _in_resnet(each, (*outer, Module((*above, *name), kind)), each.name, block)
            continue
        kind = "ResidualBlock" if isinstance(each.layer, Residual) else each.layer.kind
        yield each.name, (own := (*outer, Module((*above, *name), kind)))
        if each.branches:
            yield from _placed(each.branches["layers"], own, Counter())
            for number, inner in enumerate(each.branches["shortcut"]):
                shortcut = Module((*own[-1].path, "shortcut"), "Sequential")
                yield from _in_sequence(inner, (*own, shortcut), number)


def _in_sequence(layer: NamedLayer, outer: Modules, number: int) -> Iterator[tuple[str, Modules]]:
    if layer.branches or layer.layer.name:
        return _placed([layer], outer[:-1], None)
    return iter([(layer.name, (*outer, Module((*outer[-1].path, str(number)), layer.layer.kind)))])


def _in_resnet(
    layer: NamedLayer, outer: Modules, root: str, block: str
) -> Iterator[tuple[str, Modules]]:
    """A ResNet's layers have timm's names, which spell out its modules."""
    for each in (each for branch in layer.branches.values() for each in branch):
        parts, own = each.name.removeprefix(f"{root}.").split("."), outer
        for depth, part in enumerate(parts):
            kind = block if depth == 1 else each.layer.kind
            kind = "Sequential" if re.fullmatch(r"layer\d|downsample", part) else kind
            own = (*own, Module((*own[-1].path, part), kind))
        yield each.name, own
        yield from _in_resnet(each, outer, root, block)


@dataclass
class ImportedLayer:
    name: str
    factory: OriginalFactory

    @classmethod
    def of(cls, run: RunSpec, graph: Graph, name: str) -> "ImportedLayer":
        layer, place = imported_layers(run.config.model)[name], f"the layer {name}"
        spec = InputSpec.of(run.config, run.manifest, name, graph.imports[name])
        classes = objective_of(run.config.experiment, run.manifest).outputs
        try:
            source = ModelSource.fetched(layer, without_figures(spec), place, run.pins.get(name))
            return cls(name, OriginalFactory.tried_out(source, classes, run.seed))
        except (CrosstrainError, OSError) as error:
            raise CrosstrainError(
                f"{place}: `port` reads its code again, from {run.working_directory}, and that "
                f"failed; put back what the run used: {error}"
            ) from None

    @cached_property
    def original(self) -> Original:
        """The model to call and to look at, which is never traced."""
        return self.factory.fresh(0)

    def traceable(self, spec: InputSpec) -> Original:
        source = self.factory.source
        spec = replace(spec, blank=source.input_spec.blank)
        factory = replace(self.factory, source=source._replace(input_spec=spec))
        return factory.fresh(0, exact=source.kind.is_traced_in_float64)


def without_figures(spec: InputSpec) -> InputSpec:
    """Where the user's loss reads what the model returns, all of that counts."""
    if OWN_LOSS not in spec.figures:
        return replace(spec, figures={})
    return replace(spec, figures={}, output=None, keeps_all_outputs=True)
