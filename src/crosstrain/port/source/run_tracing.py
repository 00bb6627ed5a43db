"""Go through a run's layers as its graph was built, at any size, with a listener."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from crosstrain.data.roles import graph_input, model_input
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, OUTPUTS, OWN_LOSS, Graph, Input, Parameter
from crosstrain.graph.operations import BATCH, Shape, order_of
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import fragments
from crosstrain.importers.input_spec import GIVEN, MASK, InputSpec
from crosstrain.importers.tracing import parameters_of
from crosstrain.models.layer import LAYOUT, LayerBuilder
from crosstrain.models.layers.imported import Imported
from crosstrain.models.model import (
    build_graph,
    imported_layers,
    matching,
    matching_tensors,
    name_layers,
)
from crosstrain.objectives import objective_of
from crosstrain.port.program import Module, inverse
from crosstrain.port.source.run_files import RunSpec
from crosstrain.port.source.run_layers import (
    ImportedLayer,
    Modules,
    modules_of,
    own_layers,
    without_figures,
)
from crosstrain.port.source.run_listener import Order, Refused, RunListener
from crosstrain.port.source.run_outputs import logits_of, picked, predictions

LOGITS = "outputs/own_logits"
"""The label of what comes before a last softmax, where the model's loss reads what comes after."""


class Run:
    """A run's model, with its fields and its images in the layout of its first layer."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec, self.graph = spec, Graph.from_json(spec.graph)
        config, self.manifest = spec.config, spec.manifest
        self.config, self.layers = config, own_layers(config.model)
        self.objective = objective_of(config.experiment, self.manifest)
        freeze, place = config.experiment.freeze, f"{config.place}.freeze"
        self.frozen_layers = matching(config.model, freeze, place)
        self.frozen = matching_tensors(config.model, self.graph, freeze, place)
        names = imported_layers(config.model)
        self.imports = {name: ImportedLayer.of(spec, self.graph, name) for name in names}
        self.layout = getattr(self.layers[0].layer, "layout", LAYOUT)
        vocabulary = self.manifest.vocabulary
        self.padding = vocabulary.padding if vocabulary else None

    @cached_property
    def fields(self) -> dict[str, Input]:
        """Declare all that the model and its loss may take, by role, as the run's graph does."""
        found = {INPUTS: model_input(self.config, self.manifest)}
        if self.padding is not None:
            found[MASK] = replace(found[INPUTS], name=MASK, kind="features")
        specs = (each.factory.source.input_spec for each in self.imports.values())
        roles = (each.name.removeprefix(GIVEN) for spec in specs for each in spec.further)
        return found | {e: graph_input(self.manifest, e) for e in roles if e not in found}

    def order(self, role: str) -> Order | None:
        """Give a field's transposition from the graph's layout."""
        is_image = self.fields[role].kind == "image" and self.layout != LAYOUT
        return order_of(LAYOUT, self.layout) if is_image else None

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        orders = {role: self.order(role) or range(len(e.shape)) for role, e in self.fields.items()}
        return {k: tuple(self.fields[k].shape[axis] for axis in e)[1:] for k, e in orders.items()}

    def sized(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Give every field's shape, from those that differ. A mask follows its tokens."""
        mask = {MASK: shapes[INPUTS]} if MASK in self.shapes and INPUTS in shapes else {}
        if any(shapes.get(role, own) != own for role, own in mask.items()):
            raise CrosstrainError("the mask must have the tokens' shape")
        return self.shapes | dict(shapes) | mask

    @cached_property
    def modules(self) -> dict[str, Modules]:
        found = modules_of(self.config.model)
        kinds = {
            found[name][-1].path: type(each.original.model).__name__
            for name, each in self.imports.items()
            if found[name]
        }
        return {
            name: tuple(Module(e.path, kinds.get(e.path, e.kind)) for e in own)
            for name, own in found.items()
        }

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """A trace may touch a tensor that no output reads, which the run's graph has dropped."""
        found: dict[str, Parameter] = {}
        for name, each in self.imports.items():
            own = parameters_of(name, each.original.tensors()).values()
            found |= {x.name: replace(x, trainable=False) for x in own}
            for x in self.graph.parameters.values():
                is_own = x.init.distribution == "imported" and x.name.startswith(f"{name}.")
                if is_own and getattr(found.get(x.name), "shape", None) != x.shape:
                    raise CrosstrainError(
                        f"the layer {name}: its code has changed since this run, and no longer "
                        f'has "{x.name.removeprefix(f"{name}.")}" in the shape that was trained'
                    )
        return found | self.graph.parameters

    def trains(self, layer: str) -> bool:
        """An import that is wholly frozen runs as in evaluation."""
        own = {k: x for k, x in self.graph.parameters.items() if k.startswith(f"{layer}.")}
        weights = {name for name, x in own.items() if x.kind != "statistic"}
        return not (
            layer in self.frozen_layers or (self.frozen & own.keys() and weights <= self.frozen)
        )


@dataclass
class Pass:
    """One way through a run's layers. Without `hears_imports`, those are only called."""

    run: Run
    listener: RunListener
    hears_imports: bool
    has_loss: bool
    given: dict[str, Symbol] = field(default_factory=dict)
    """The listener's arguments, by role."""
    returned: dict[str, Any] = field(default_factory=dict)
    """What the last layer returns, in its own layout."""
    layout: str = LAYOUT
    predicted: list[str] = field(default_factory=list)
    loss: Any = None
    loss_label: str | None = None
    """The label of a loss that the model returns itself."""
    _known: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def through(
        cls,
        run: Run,
        shapes: Mapping[str, Shape],
        training: bool,
        resizes: frozenset[str] | None,
        has_loss: bool = False,
    ) -> "Pass":
        shapes = run.sized(shapes)
        first, *others = (
            Input(GIVEN + role, (BATCH, *shapes[role]), each.dtype, "features")
            for role, each in run.fields.items()
        )
        spec = InputSpec(first.shape[1:], stored_as=first.dtype, further=tuple(others))
        # Only a model that needs it may work across the batch.
        for may_cross in dict.fromkeys((has_loss, True)):
            listener = RunListener(spec, run.parameters, training, resizes or frozenset())
            listener.may_cross = may_cross
            try:
                (own := cls(run, listener, resizes is not None, has_loss))._build()
                break
            except Refused:
                if may_cross:
                    raise
        return own

    def _build(self) -> None:
        run, listener = self.run, self.listener
        self.given = dict(zip(run.fields, listener.arguments, strict=True))
        for role, x in self.given.items():
            self._known[role] = listener.turned(x, (order := run.order(role)) and inverse(order))
        source = replace(run.fields[INPUTS], shape=(BATCH, *self._known[INPUTS].shape[1:]))
        place = f"models.{run.config.experiment.model}"
        options = run.frozen_layers, place, self._imported, run.padding is not None
        graph = build_graph(run.config.model, source, run.objective.outputs, *options)
        if not self.returned:
            self.returned, self.predicted = self._typed(graph), [OUTPUTS]

    def _typed(self, graph: Graph) -> dict[str, Any]:
        """Hear the nodes that have not been heard yet, and give the graph's outputs."""
        known, listener = self._known, self.listener
        if any(x.shape != self.run.parameters[k].shape for k, x in graph.parameters.items()):
            raise CrosstrainError("a typed layer's weights do not fit this size")
        declared: dict[str, Any] = {**graph.inputs, **graph.parameters}
        for node in (each for each in graph.nodes if each.outputs[0] not in known):
            is_between = node.op == "transpose" or node.layer in self.run.imports
            listener.at(node.layer, () if is_between else self.run.modules[node.layer])
            if node.op == "less" and node.inputs[1] == INPUTS:
                # The port is given its padding as a mask.
                known[node.outputs[0]] = self.given[MASK]
                continue
            xs = [known[name] if name in known else declared[name] for name in node.inputs]
            known[node.outputs[0]] = listener.typed(node, xs)
        return {label: known[value] for label, value in graph.outputs.items()}

    def _imported(self, layer: Imported, builder: LayerBuilder, x: str) -> str:
        run, name, listener = self.run, builder.layer, self.listener
        spec, before = fragments.entering(builder, x, layer, run.config, run.manifest)
        first, *others = self._typed(before).values()
        pairs = zip(spec.further, others, strict=True)
        further = tuple(replace(e, shape=(BATCH, *own.shape[1:])) for e, own in pairs)
        spec = replace(spec, further=further)
        xs = [first, *([self.given[MASK]] if spec.is_padded else []), *others]
        listener.at(name, run.modules[name])
        start, results = len(listener.ops), self._results(name, spec, xs)
        returned = {k: y for k, y in results.items() if k.partition("/")[0] == OUTPUTS}
        has_all = without_figures(spec).keeps_all_outputs
        labels = predictions(returned, spec.output, listener.batch) if has_all else [OUTPUTS]
        if name == name_layers(run.config.model)[-1].name:
            self.returned, self.predicted, self.layout = returned, labels, layer.layout
            self._finish(spec, results, start)
        shape = returned[labels[0]].shape[1:] if labels else (1,)
        y = builder.declare(Input(f"imported/{name}", (BATCH, *shape), "float", "features"))
        self._known[y] = returned[labels[0]] if labels else None
        return fragments.leaving(builder, y, layer, spec)

    def _results(self, name: str, spec: InputSpec, xs: Sequence[Symbol]) -> dict[str, Any]:
        layer, plain = self.run.imports[name], without_figures(spec)
        if not self.hears_imports:
            original, blank = layer.original, layer.factory.source.input_spec.blank
            zeros = plain.arguments(replace(plain, blank=blank).zeros(2))
            ys = original.outputs([original.as_tensor(_narrow(each)) for each in zeros])
            batch = self.listener.batch
            return {
                k: self.listener.stand_in((batch, *y.shape[1:]) if len(y.shape) else ())
                for k, y in ys.items()
            }
        if self.has_loss and OWN_LOSS in spec.figures:
            plain = replace(plain, figures={OWN_LOSS: spec.figures[OWN_LOSS]})
        return self.listener.imported(layer.traceable(plain), xs, self.run.trains(name))

    def _finish(self, spec: InputSpec, results: Mapping[str, Any], start: int) -> None:
        """Find the logits and the loss among the last layer's results."""
        listener, returned = self.listener, self.returned
        self.loss = results.get(OWN_LOSS)
        if (loss := spec.figures.get(OWN_LOSS)) and loss.source.output is not None:
            self.loss_label = picked(list(returned), loss.source.output)[0]
            returned[self.loss_label] = listener.reshape(returned[self.loss_label], ())
        if self.predicted and self.run.objective.takes_logits and listener.ops[start:]:
            y = returned[self.predicted[0]]
            if (logits := logits_of(listener, y, listener.ops[start:])) is not y:
                returned[LOGITS], self.predicted = logits, [LOGITS, *self.predicted[1:]]

    def order(self, label: str) -> Order | None:
        """Give an output's transposition to the layout of the first layer."""
        is_moved = np.ndim(self.returned[label]) == len(LAYOUT) and self.layout != self.run.layout
        return order_of(self.layout, self.run.layout) if is_moved else None


def _narrow(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype.kind == "f" else x
