"""Prove an import: compare its graph with the original itself, in float64."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.base import Backend
from crosstrain.backends.program import Program, Values
from crosstrain.graph import draws
from crosstrain.graph.graph import (
    INPUTS,
    METRIC,
    OUTPUTS,
    OWN_LOSS,
    PENALTY,
    Fields,
    Graph,
    is_figure,
)
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import INPUT, Draws, Original, Pass, PassInputs, differentiated
from crosstrain.importers.tracing import Trace, is_result
from crosstrain.importers.user_code import ModelFailed
from crosstrain.models.draws import generator
from crosstrain.models.weights import Tensors
from crosstrain.results.records import Comparison
from crosstrain.training.parity.probes import gradient_norm, norm

TOLERANCE = 1e-6
_NUDGE = 0.1
_ROUNDING = 1e-12
_BATCH_SIZE = (
    ". If it computes with the batch's size N, keep to multiples of N, N - 1 and N², and their "
    "reciprocals"
)


class Step(NamedTuple):
    """One pass of the original, and how its graph compared."""

    comparisons: list[Comparison]
    original: Pass

    @property
    def holds(self) -> bool:
        return all(each.ok for each in self.comparisons)


@dataclass(frozen=True)
class Proof:
    backend: Backend
    spec: NetworkSpec
    name: str
    input_spec: InputSpec
    to_input: bool = False
    """Whether layers before the import learn, so that its input's gradient matters."""

    def comparisons(
        self,
        fresh: Callable[[], Original],
        traces: Sequence[Trace],
        start: Tensors,
        inputs: Fields,
    ) -> list[Comparison]:
        """Step 0 has the starting weights, and step 1 others, since a zero hides its branch."""
        found, backward = [], self.goes_backward(traces[0])
        for step, tensors in enumerate((start, perturbed(self.name, traces[0].graph, start))):
            original = fresh()
            for trace in traces:
                found += self.step(original, trace, tensors, inputs, step, backward).comparisons
        return found

    def goes_backward(self, trace: Trace) -> bool:
        """Say whether a run that trains through this trace needs any of its gradients."""
        return trace.training or self.to_input

    def outputs(self, trace: Trace, tensors: Tensors, inputs: Fields) -> np.ndarray:
        """Run the graph alone, with the same draws for every example."""
        keys = np.ones((len(inputs[INPUTS]), 2), int)
        return self._run(trace.graph, tensors, inputs, keys, None).outputs[OUTPUTS]

    def step(
        self,
        original: Original,
        trace: Trace,
        tensors: Tensors,
        inputs: Fields,
        number: int,
        backward: bool,
        may_retry: bool = True,
    ) -> Step:
        graph, random, count = trace.graph, generator(number, "proof's pass"), len(inputs[INPUTS])
        keys = random.integers(draws.PRIME, size=(count, 2))
        shape = () if OWN_LOSS in graph.outputs else (count, *graph.out_shape)
        cotangents = cotangents_for(graph.outputs, shape, random) if backward else None
        wide = {name: value.astype(np.float64, copy=False) for name, value in tensors.items()}
        draw = Draws(self.name, keys, trace.batch_axes)
        draw = draw if trace.training else Draws.in_evaluation(self.name, count, trace.batch_axes)
        xs, to_input = self.input_spec.arguments(inputs), self.to_input and backward
        theirs = original.run(wide, PassInputs(xs, draw, cotangents, to_input))
        try:
            ours = self._run(graph, wide, inputs, keys, cotangents)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelFailed(
                f"its graph fails on a batch of {count}: {cause}{_BATCH_SIZE}"
            ) from error
        comparisons = [
            Comparison(
                quantity=f"{'' if trace.training else 'predict_'}{quantity}_float64",
                error=error,
                tolerance=TOLERANCE,
                ok=error <= TOLERANCE,
                layer=layer,
                step=number,
                examples=count,
            )
            for quantity, layer, error in self._errors(graph, wide, ours, theirs)
        ]
        if may_retry and _may_have_tipped(comparisons):
            random = generator(number, "tipped")
            moved = {n: x * random.normal(1, 1e-5, x.shape) for n, x in tensors.items()}
            return self.step(original, trace, moved, inputs, number, backward, may_retry=False)
        return Step(comparisons, replace(theirs, modules={}))

    def _errors(
        self, graph: Graph, tensors: Tensors, ours: Pass, theirs: Pass
    ) -> Iterator[tuple[str, str, float]]:
        """Yield errors in the order of computation, so the first to fail locates the fault."""
        labels = [e for e in ours.outputs if e != OUTPUTS or graph.predicts]
        found = _unpadded(graph, ours.outputs, theirs.outputs)
        ends = {e: _end_error(e, found[e], theirs.outputs.get(e)) for e in labels}
        # A module may write over its output later, so these only say where a failure began.
        for module in ours.modules if max(ends.values()) > TOLERANCE else ():
            if module in theirs.modules:
                error = error_of(ours.modules[module], theirs.modules[module], 0)
                yield "layer_output", f"{self.name}.{module}", error
        for label, error in ends.items():
            if is_figure(label):
                yield label.partition("/")[0], label.replace(METRIC, "metrics."), error
            else:
                yield "logits", self.name, error
        for name in (n for n in tensors if n in theirs.statistics or n in ours.statistics):
            got, wanted = (each.statistics.get(name, tensors[name]) for each in (ours, theirs))
            yield "batch_norm_statistics", self._layer(graph, name), error_of(got, wanted, 1e-3)
        # The gradient of a bias before a batch norm is zero, and all of one past a sure softmax.
        size = ours.outputs[differentiated(ours.outputs)[0]].size
        floor = max(0.01 * gradient_norm(theirs.gradients), TOLERANCE * math.sqrt(size))
        for name in reversed([INPUT, *tensors]):
            if known := [each.gradients[name] for each in (ours, theirs) if name in each.gradients]:
                got, wanted = (each.gradients.get(name, 0 * known[0]) for each in (ours, theirs))
                yield "gradient", self._layer(graph, name), error_of(got, wanted, floor)

    def _layer(self, graph: Graph, name: str) -> str:
        full = f"{self.name}.{name}"
        return graph.parameters[full].layer if full in graph.parameters else full

    def _run(
        self,
        graph: Graph,
        tensors: Tensors,
        inputs: Fields,
        keys: np.ndarray,
        cotangents: Tensors | None,
    ) -> Pass:
        backend, ops, cut = self.backend, self.backend.ops, len(self.name) + 1
        layouts = backend.preferences(self.spec).layouts
        graph = in_layouts(in_exact_forms(graph, ops.has_kernel), layouts)
        orders = {n: each.order or range(len(each.shape)) for n, each in graph.parameters.items()}
        state = {
            name: backend.variable(
                name, np.array(tensors[name[cut:]].transpose(order), float, order="C")
            )
            for name, order in orders.items()
        }
        program = Program(graph, ops)
        inputs = {n: x.astype(float) if x.dtype.kind == "f" else x for n, x in inputs.items()}
        given = {name: backend.put(x) for name, x in (inputs | {draws.KEYS: keys}).items()}
        learning = {name: state[name] for name in graph.trainable}
        if self.to_input and graph.differentiable_in([INPUTS]):
            learning[INPUTS] = backend.variable(INPUTS, inputs[INPUTS])

        def passed(state: Values, given: Values, learning: Values, weights: Values) -> Value:
            def forward(own: Values) -> tuple[Value, tuple[Values, Values]]:
                (outputs,), moved = program(state | own, [given | own])
                terms = (outputs[k] * x for k, x in weights.items() if k in outputs)
                first, *others = (ops.sum(ops.reshape(x, (-1,)), (0,)) for x in terms)
                return sum(others, first), (outputs, moved)

            if learning and weights:
                return backend.differentiate(forward, learning)
            (outputs,), moved = program(state, [given])
            return {}, (outputs, moved)

        weights = {label: backend.put(x) for label, x in (cotangents or {}).items()}
        gradients, (outputs, moved) = backend.at_once(passed, state, given, learning, weights)
        # JAX sorts the keys, and errors are listed in the order of computation.
        outputs = {label: outputs[label] for label in graph.outputs}
        seen = {label: backend.fetch(value) for label, value in outputs.items()}
        found = {INPUT: backend.fetch(gradients.pop(INPUTS))} if INPUTS in gradients else {}
        for name, gradient in gradients.items():
            found[name[cut:]] = backend.fetch(gradient).transpose(np.argsort(orders[name]))
        return Pass(
            {label: value for label, value in seen.items() if is_result(label)},
            {label[cut:]: value for label, value in seen.items() if not is_result(label)},
            found,
            {name[cut:]: backend.fetch(value) for name, value in moved.items()},
        )


def cotangents_for(labels: Collection[str], shape: Shape, random: np.random.Generator) -> Tensors:
    """Weigh the outputs that a run differentiates, of which the first has this shape."""
    first, penalty = differentiated(labels)
    weights = random.standard_normal(shape) if shape else np.ones(())
    return {first: weights, penalty: np.array(math.sqrt(weights.size))}


def _unpadded(graph: Graph, ours: Tensors, theirs: Tensors) -> Tensors:
    """An unpacked sequence ends with its batch's longest. The loss shows whether that matters."""
    has_lengths = any("lengths" in each.attributes.get("operands", ()) for each in graph.nodes)
    if not (has_lengths and OWN_LOSS in ours):
        return ours
    shapes = {e: x.shape for e, x in theirs.items() if e in ours and 1 < x.ndim == ours[e].ndim}
    return ours | {label: ours[label][tuple(map(slice, shape))] for label, shape in shapes.items()}


def _end_error(label: str, ours: np.ndarray, theirs: np.ndarray | None) -> float:
    if theirs is None:
        return math.inf
    # A `squeeze()` drops the axis of a batch of one.
    if ours.shape[:1] in ((), (1,)) and theirs.size == ours.size:
        theirs = theirs.reshape(ours.shape)
    # A metric may be 0/0 on a few examples, and a further output may hold a mask's infinities.
    is_finite = label in (OUTPUTS, OWN_LOSS, PENALTY)
    if not is_finite and np.array_equal(ours, theirs, equal_nan=True):
        return 0.0
    return error_of(ours.astype(float), theirs.astype(float), 1e-3 if is_figure(label) else 0)


def _may_have_tipped(comparisons: Sequence[Comparison]) -> bool:
    """A kernel's float32 constant can tip a ReLU. A fault stays when the weights move."""
    failing = {each.quantity for each in comparisons if not each.ok}
    outputs = (each.error for each in comparisons if "logits" in each.quantity)
    rounds = any(_ROUNDING < error <= TOLERANCE for error in outputs)
    return rounds and bool(failing) and all("gradient" in each for each in failing)


def perturbed(layer: str, graph: Graph, start: Tensors) -> Tensors:
    random, changed = generator(0, "proof"), dict(start)
    norms = list(graph.of_op("batch_norm", "batch_norm_training"))
    means, variances = ({node.inputs[at] for node in norms} for at in (3, 4))
    for name, value in start.items():
        full = f"{layer}.{name}"
        if full in variances:
            changed[name] = (value + _NUDGE) * random.uniform(0.5, 1.5, value.shape)
        elif full in means or (
            full in graph.parameters and graph.parameters[full].kind != "statistic"
        ):
            noise = random.standard_normal(value.shape)
            changed[name] = np.asarray(value + _NUDGE * typical_size(value) * noise, np.float32)
    return changed


def typical_size(value: np.ndarray) -> float:
    """A matrix that starts at zero is given the size that keeps its outputs' scale."""
    least = math.sqrt(max(value.shape, default=1) / max(1, value.size))
    return max(norm(value) / math.sqrt(max(1, value.size)), least / value.ndim if value.ndim else 1)


def error_of(ours: np.ndarray, theirs: np.ndarray, floor: float) -> float:
    if ours.shape != theirs.shape or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return math.inf
    return norm(ours - theirs) / max(norm(theirs), floor, 1e-300)


def describe_failure(first: Comparison, circumstances: str) -> str:
    is_own = is_figure(str(first.layer).replace("metrics.", METRIC))
    where = f'"{first.layer}"' if is_own else f'the module "{first.layer}"'
    return (
        f"the import and its original disagree, first at {where}: "
        f"{circumstances}, {first.quantity} differs by {first.error:.2g}, and the tolerance is "
        f"{first.tolerance:g}{_BATCH_SIZE if is_own else ''}"
    )
