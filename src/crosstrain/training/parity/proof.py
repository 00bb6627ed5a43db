"""Prove an import: compare its graph with the original itself, in float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.base import Backend
from crosstrain.backends.program import Program, Values
from crosstrain.graph import draws
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.importing.intake import Intake
from crosstrain.importing.original import Draws, Original, Pass
from crosstrain.models.draws import generator
from crosstrain.models.weights import Tensors
from crosstrain.results.records import Comparison
from crosstrain.training.parity.probes import gradient_norm, norm

TOLERANCE = 1e-6
_NUDGE = 0.1


@dataclass(frozen=True)
class Trace:
    """Beside OUTPUTS, its graph gives what each module returned, under the module's name."""

    graph: Graph
    training: bool
    batch_axes: list[int]


@dataclass(frozen=True)
class Proof:
    backend: Backend
    spec: NetworkSpec
    original: Original
    name: str
    intake: Intake
    inputs: np.ndarray

    def comparisons(self, traces: list[Trace], start: Tensors) -> list[Comparison]:
        """Step 0 has the starting weights, and step 1 others, since a zero hides its branch."""
        found = []
        for step, tensors in enumerate((start, self._perturbed(traces[0].graph, start))):
            for trace in traces:
                prefix = "" if trace.training else "predict_"
                found += [
                    Comparison(
                        quantity=f"{prefix}{quantity}_float64",
                        error=error,
                        tolerance=TOLERANCE,
                        ok=error <= TOLERANCE,
                        layer=layer,
                        step=step,
                        examples=len(self.inputs),
                    )
                    for quantity, layer, error in self._errors(trace, tensors)
                ]
        return found

    def sees_ahead(self, trace: Trace, tensors: Tensors) -> bool:
        """Say whether a change to a sequence's second half changes the first half's outputs."""
        half, graph = self.inputs.shape[1] // 2, trace.graph
        if graph.out_shape[:1] != self.inputs.shape[1:2]:
            return False
        pair = self.inputs[[0, 0]]
        pair[1, half:] = pair[0, half:] == 0
        fixed = {name: replace(each, trainable=False) for name, each in graph.parameters.items()}
        graph = replace(graph, parameters=fixed).computing({OUTPUTS: graph.outputs[OUTPUTS]})
        outputs = replace(self, inputs=pair)._run(graph, tensors, np.zeros(1), np.ones(1)).output
        return _error(outputs[0, :half], outputs[1, :half], 0) > TOLERANCE

    def _perturbed(self, graph: Graph, start: Tensors) -> Tensors:
        random, changed = generator(0, "proof"), dict(start)
        norms = list(graph.of_op("batch_norm", "batch_norm_training"))
        means, variances = ({node.inputs[at] for node in norms} for at in (3, 4))
        for name, value in start.items():
            full = f"{self.name}.{name}"
            if full in variances:
                changed[name] = (value + _NUDGE) * random.uniform(0.5, 1.5, value.shape)
            elif full in means or (
                full in graph.parameters and graph.parameters[full].kind != "statistic"
            ):
                # A matrix that starts at zero is given the size that keeps its outputs' scale.
                least = math.sqrt(max(value.shape, default=1) / max(1, value.size))
                size = max(
                    norm(value) / math.sqrt(max(1, value.size)),
                    least / value.ndim if value.ndim else 1,
                )
                noise = random.standard_normal(value.shape)
                changed[name] = (value + _NUDGE * size * noise).astype(np.float32)
        return changed

    def _errors(self, trace: Trace, tensors: Tensors) -> Iterator[tuple[str, str, float]]:
        """They are in the order of computation, so the first to fail is where the fault is."""
        graph, random, count = trace.graph, generator(1, "proof"), len(self.inputs)
        keys = random.integers(draws.PRIME, size=(count, 2))
        cotangent = random.standard_normal((count, *graph.out_shape))
        tensors = {name: value.astype(np.float64, copy=False) for name, value in tensors.items()}
        draw = Draws(self.name, keys, trace.batch_axes) if trace.training else None
        theirs = self.original.run(tensors, self.intake.arguments(self.inputs), cotangent, draw)
        ours = self._run(graph, tensors, keys, cotangent)

        last = _error(ours.output, theirs.output, 0)
        # A module may write over its output later, so these only say where a failure began.
        for module in ours.modules if last > TOLERANCE else ():
            if module in theirs.modules:
                error = _error(ours.modules[module], theirs.modules[module], 0)
                yield "layer_output", f"{self.name}.{module}", error
        yield "logits", self.name, last
        for name, value in theirs.statistics.items():
            error = _error(ours.statistics.get(name, tensors[name]), value, 1e-3)
            yield "batch_norm_statistics", self._layer(graph, name), error
        # The gradient of a bias before a batch norm is zero, and all of one past a sure softmax.
        floor = max(0.01 * gradient_norm(theirs.gradients), TOLERANCE * norm(cotangent))
        for name in reversed(tensors):
            if name in theirs.gradients or name in ours.gradients:
                got, wanted = (p.gradients.get(name, 0 * tensors[name]) for p in (ours, theirs))
                yield "gradient", self._layer(graph, name), _error(got, wanted, floor)

    def _layer(self, graph: Graph, name: str) -> str:
        full = f"{self.name}.{name}"
        return graph.parameters[full].layer if full in graph.parameters else full

    def _run(self, graph: Graph, tensors: Tensors, keys: np.ndarray, cotangent: np.ndarray) -> Pass:
        backend, ops, cut = self.backend, self.backend.ops, len(self.name) + 1
        graph = in_layouts(graph, backend.preferences(self.spec).layouts)
        orders = {n: each.order or range(len(each.shape)) for n, each in graph.parameters.items()}
        state = {
            name: backend.variable(
                name, np.array(tensors[name[cut:]].transpose(order), float, order="C")
            )
            for name, order in orders.items()
        }
        program, weights = Program(graph, ops), backend.put(cotangent)
        given = {INPUTS: backend.put(self.inputs), draws.KEYS: backend.put(keys)}

        def forward(trainable: Values) -> tuple[Value, tuple[Values, Values]]:
            (outputs,), moved = program(state | trainable, [given])
            weighted = outputs[OUTPUTS] * weights
            return ops.sum(weighted, tuple(range(cotangent.ndim))), (outputs, moved)

        trainable = {name: state[name] for name in graph.trainable}
        gradients, (outputs, moved) = (
            backend.differentiate(forward, trainable) if trainable else ({}, forward({})[1])
        )
        seen = {label: backend.fetch(value) for label, value in outputs.items()}
        return Pass(
            seen.pop(OUTPUTS),
            {label[cut:]: value for label, value in seen.items()},
            {
                n[cut:]: backend.fetch(g).transpose(np.argsort(orders[n]))
                for n, g in gradients.items()
            },
            {name[cut:]: backend.fetch(value) for name, value in moved.items()},
        )


def _error(ours: np.ndarray, theirs: np.ndarray, floor: float) -> float:
    if ours.shape != theirs.shape or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return math.inf
    return norm(ours - theirs) / max(norm(theirs), floor, 1e-300)
