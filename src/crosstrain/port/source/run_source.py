"""A source that is a run: its layers' code for the program, and its stored graph for the proof."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from crosstrain.diff.arrays import relative_error
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, OUTPUTS, OWN_LOSS, PADDING, Graph
from crosstrain.graph.on_host import DTYPES
from crosstrain.graph.operations import order_of
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import fragments
from crosstrain.importers.factory import values_of
from crosstrain.importers.input_spec import MASK
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.models.layer import LAYOUT, walk
from crosstrain.models.weights import initial_value, read_weights
from crosstrain.objectives import objective_of
from crosstrain.port.printing.tree import CONTAINERS
from crosstrain.port.program import Program, Value
from crosstrain.port.source import run_graphs
from crosstrain.port.source.paths import is_linen
from crosstrain.port.source.run_files import RunSpec
from crosstrain.port.source.run_listener import Order
from crosstrain.port.source.run_outputs import keys_for
from crosstrain.port.source.run_tracing import Pass, Run
from crosstrain.port.source.side import Everything, argument_names
from crosstrain.port.source.source import Results, Shapes, Source
from crosstrain.port.syntax import class_name
from crosstrain.port.weights import Tensors, Traits

_ROUNDING, _SAME = 1e-7, 1e-5


class RunSource(Source):
    def __init__(self, spec: RunSpec, resizes: frozenset[str]) -> None:
        # A framework takes its settings only before its first use.
        objective = objective_of(spec.config.experiment, spec.manifest)
        self._backend, network = start_in_float64(spec.backend, objective, 1)
        self._layouts = self._backend.preferences(network).layouts
        self.run, self.name = (run := Run(spec)), spec.name
        self.channels_last, self.loss_problem = run.layout == LAYOUT, ""
        self.first = self._first_passes(resizes)
        """The passes at the run's own size, by mode, with its loss if that can be written."""
        self.batch, self.labels = self.first[True].listener.batch, self._labels()
        self.keys = keys_for(self.labels)
        read = {x for each in self.first.values() for x in self._program(each).readers()}
        self.roles = [
            role
            for number, role in enumerate(run.fields)
            if role == INPUTS or any(e.listener.inputs[number] in read for e in self.first.values())
        ]
        self.shapes = tuple(run.shapes[role] for role in self.roles)
        self.dtypes = [run.fields[role].dtype for role in self.roles]  # type: ignore[misc]
        self._passes = {(self.shapes, mode): each for mode, each in self.first.items()}
        self._name_classes()

    def _first_passes(self, resizes: frozenset[str]) -> dict[bool, Pass]:
        loss = self.run.config.experiment.loss
        if loss and loss.call:
            try:
                return {e: Pass.through(self.run, {}, e, resizes, True) for e in (True, False)}
            except (CrosstrainError, OSError) as error:
                self.loss_problem = " ".join(str(error).split())
        return {mode: Pass.through(self.run, {}, mode, resizes) for mode in (True, False)}

    def _labels(self) -> list[str]:
        """The port returns the run's predictions, and whatever else its loss is made from."""
        first, later = self.first.values()
        labels = [e for e in (*first.predicted, first.loss_label) if e in later.returned]
        if first.loss is not None:
            read = loss_reads(first)
            if all(label in later.returned for label in read):
                labels += read
            else:
                self.loss_problem = "it reads an output that the model returns only in training"
        return list(dict.fromkeys(filter(None, labels)))

    def _name_classes(self) -> None:
        run, flat = self.run, {"Functional"}
        self.kind, self._hints = class_name(run.config.experiment.model, "Net"), list[str]()
        inner = {e.kind for own in run.modules.values() for e in own}
        self.kind = "Net" if self.kind in inner else self.kind
        own_imports = (run.imports[e.name] for e in walk(run.layers) if e.name in run.imports)
        # Typed layers start as Keras's do, unless the study says otherwise.
        self.framework = next((e.factory.source.layer.importer for e in own_imports), "keras")
        models = [each.original.model for each in run.imports.values()]
        if first := run.imports.get(run.layers[0].name):
            own = type(first.original.model).__name__
            self.kind = own if len(run.layers) == 1 and own not in CONTAINERS else self.kind
            if len(run.layers) == 1 and getattr(first.original.model, "inputs", None):
                flat.add(self.kind)
            self._hints = argument_names(first.original)[:1]
        self.flat_kinds = Everything() if any(map(is_linen, models)) else flat

    def takes(self, shapes: Shapes) -> bool:
        try:
            Pass.through(self.run, dict(zip(self.roles, shapes, strict=True)), False, None)
        except Exception:  # Each framework has its own error for a shape that does not fit.
            return False
        return True

    def trace(self, shapes: Shapes, training: bool, resizes: frozenset[str]) -> Program:
        if (shapes, training) not in self._passes:
            sizes = dict(zip(self.roles, shapes, strict=True))
            self._passes[shapes, training] = Pass.through(self.run, sizes, training, resizes)
        program = self._program(self._passes[shapes, training])
        inputs = dict(zip(self.run.fields, program.inputs, strict=True))
        program.inputs = [inputs[role] for role in self.roles]
        for x, role in zip(program.inputs, self.roles, strict=True):
            x.hint = self.field_name(role)
        program.inputs[0].hint = next(iter(self._hints), program.inputs[0].hint)
        return program

    def field_name(self, role: str) -> str:
        return self.run.manifest.roles.get(role) or ("" if role == INPUTS else role)

    def _outputs(self, own: Pass) -> list[Any]:
        own.listener.at("", ())
        return [own.listener.turned(own.returned[e], own.order(e)) for e in self.labels]

    def _program(self, own: Pass) -> Program:
        listener = own.listener
        xs = tuple(map(listener.value_of, self._outputs(own)))
        labels = tuple(OUTPUTS if key is None else f"{OUTPUTS}/{key}" for key in self.keys)
        listener.note("return", {"xs": xs, "labels": labels}, ())
        program = Program(list(listener.inputs), [replace(op) for op in listener.ops])
        listener.ops.pop()
        program.prune()
        frozen = {op.output for op in program.named("tensor") if op["name"] in self.run.frozen}
        for op in program.named("batch_norm"):
            if op["weight"] in frozen or op["mean"] in frozen:
                op.args, op.outputs = op.args | {"momentum": None}, op.outputs[:1]
        return program

    @cached_property
    def traits(self) -> Mapping[str, Traits]:
        paths = self.first[False].listener.paths | self.first[True].listener.paths
        own = self.run.parameters
        return {name: Traits(paths[name], own[name].trainable, l2=own[name].l2) for name in own}

    @cached_property
    def weights(self) -> Tensors:
        run = self.run
        return self.completed(read_weights(run.spec.weights, run.graph.parameters.values()))

    def completed(self, weights: Tensors) -> Tensors:
        """Add the imported tensors that the run's graph does not read."""
        if weights.keys() >= self.run.parameters.keys():
            return weights
        return {**self.fresh(self.run.spec.seed), **weights}

    def fresh(self, seed: int) -> Tensors:
        typed = (x for x in self.run.parameters.values() if x.init.distribution != "imported")
        found = {each.name: initial_value(each, seed) for each in typed}
        for name, layer in self.run.imports.items():
            found |= {f"{name}.{k}": x for k, x in values_of(layer.factory.fresh(seed)).items()}
        return found

    def stored_order(self, label: str) -> Order | None:
        """Give the transposition from the layout in which the run's graph has an output."""
        own = self.first[True]
        specs = (each.factory.source.input_spec for each in self.run.imports.values())
        is_turned = label in own.predicted[:1] and all(each.needs_one_output for each in specs)
        layout = LAYOUT if is_turned else own.layout
        is_moved = np.ndim(own.returned[label]) == len(LAYOUT) and layout != self.run.layout
        return order_of(layout, self.run.layout) if is_moved else None

    @cached_property
    def _stored(self) -> dict[str, str]:
        """The label that the run's graph has for each of the port's outputs, if it has one."""
        own, graph = self.first[True], self.run.graph
        labels = [each for each in self.labels if each in own.predicted]
        # Where the first output has no row for each example, as CLIP's, the loss stands in for it.
        stored = list(graph.predictions) if graph.predicts else []
        stored = stored if len(labels) == len(stored) else stored[:1]
        found = dict(zip(labels, stored, strict=False))
        return found | ({own.loss_label: OWN_LOSS} if own.loss_label else {})

    def graph(self, shapes: Shapes, training: bool) -> Graph:
        """Give the stored graph or, for sizes and outputs that it lacks, one that is built anew."""
        if shapes == self.shapes and self._stored.keys() >= set(self.labels):
            return self._stored_graph(self.labels, training)
        return self.rebuilt_graph(shapes, training)

    def _stored_graph(self, labels: Sequence[str], training: bool) -> Graph:
        outputs = [(self._stored[each], self.stored_order(each)) for each in labels]
        return run_graphs.stored_graph(self.run, self.roles, outputs, training)

    def rebuilt_graph(self, shapes: Shapes, training: bool) -> Graph:
        own = self._passes[shapes, training]
        ends = {str(n): own.listener.lift(y).name for n, y in enumerate(self._outputs(own))}
        graph = fragments.frozen(own.listener.builder.finish(ends), self.run.frozen)
        return run_graphs.by_role(graph)

    def check_that_it_is_unchanged(self) -> None:
        """Hold the layers' code, as it is now, to the graph that the run trained."""
        rebuilt = self.rebuilt_graph(self.shapes, False)
        if not self.run.imports or run_graphs.is_random(rebuilt):
            return
        labels, fields = (
            [e for e in self.labels if e in self._stored],
            self.examples(self.shapes, 2),
        )
        found = dict(zip(self.labels, self.computed(rebuilt, fields), strict=True))
        stored = self.computed(self._stored_graph(labels, False), fields)
        for label, y in zip(labels, stored, strict=True):
            if found[label].shape != y.shape or relative_error(found[label], y) > _SAME:
                raise CrosstrainError(
                    "the model's code has changed since this run, and computes something else "
                    "with the trained weights; put back the code that the run used, or run the "
                    "study again"
                )

    def computed(self, graph: Graph, fields: Tensors) -> list[np.ndarray]:
        return run_graphs.computed(self._backend, self._layouts, graph, self.weights, fields)[0]

    def results(self, shapes: Shapes, count: int, training: bool, backward: bool) -> Results:
        graph, fields = self.graph(shapes, training), self.examples(shapes, count)
        results = Results([fields[role] for role in self.roles], self.computed(graph, fields))
        random, given = np.random.default_rng(0), (self._backend, self._layouts, graph)
        if backward:
            ys = [np.asarray(random.standard_normal(y.shape), np.float32) for y in results.outputs]
            results.cotangents = ys
            results.gradients = run_graphs.computed(*given, self.weights, fields, ys)[1]
        # The backend runs only in float64 here, so float32 is imitated by rounding the weights.
        moved = {k: x * random.normal(1, _ROUNDING, x.shape) for k, x in self.weights.items()}
        rounded = run_graphs.computed(*given, moved, fields)[0]
        results.rounding = max(map(relative_error, rounded, results.outputs))
        return results

    @cached_property
    def real_examples(self) -> Tensors:
        return load_file(self.run.spec.examples)

    def examples(self, shapes: Shapes, count: int) -> dict[str, np.ndarray]:
        """Give every field. Real examples are cut, or repeated, to another size."""
        run, random, found = self.run, np.random.default_rng(count), {}
        sizes = run.sized(dict(zip(self.roles, shapes, strict=True)))
        real = self.real_examples
        for role, each in run.fields.items():
            if (name := INPUTS if role == MASK else role) not in real:
                found[role] = random.standard_normal((count, *sizes[role]), np.float32)
                continue
            pairs = zip((count, *sizes[role]), real[name].shape, strict=True)
            x = real[name][np.ix_(*(np.arange(new) % old for new, old in pairs))]
            if role == MASK:
                x = x != PADDING
            elif each.kind == "tokens":
                x = np.where(x == PADDING, run.padding or 0, x)
            found[role] = x.astype(np.float32 if each.dtype == "float" else DTYPES[each.dtype])
        return found


def loss_reads(own: Pass) -> list[str]:
    """List the model's outputs that the loss is computed from."""
    values, labels = own.listener.values, dict[Value, str]()
    for label, y in own.returned.items():
        if isinstance(y, Symbol) and y.name in values:
            labels.setdefault(values[y.name], label)
    needed = {own.listener.value_of(own.loss)}
    for op in reversed(own.listener.ops):
        if not (needed - labels.keys()).isdisjoint(op.outputs):
            needed.update(op.inputs)
    return [label for value, label in labels.items() if value in needed]
