"""Trace an original into a graph, in training or in evaluation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import OUTPUTS, OWN_LOSS, Graph, Init, Parameter, is_figure
from crosstrain.graph.high_level import in_default_forms
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.factory import OriginalFactory
from crosstrain.importers.original import Original, Tensor, differentiated
from crosstrain.importers.tracer import Tracer
from crosstrain.importers.user_code import UNKNOWN_PLACE, Refusal, user_traceback

# One pass of a check may take about a second. An activation costs as much as so many FLOPs.
_FLOPS_A_PASS, _FLOPS_A_VALUE = 1.2e10, 200


@dataclass(frozen=True)
class Trace:
    """A graph of the model's outputs, its figures, and what each module returned, by name."""

    graph: Graph
    training: bool
    batch_axes: Sequence[int | None]

    @property
    def without_modules(self) -> Graph:
        return self.graph.computing({k: v for k, v in self.graph.outputs.items() if is_result(k)})

    def affordable(self, backward: bool = True) -> int:
        """Count the examples that one pass of a check can take."""
        graph = in_default_forms(self.graph)
        sizes = (math.prod(each.shape) for each in graph.types.values())
        values = sum(-size for size in sizes if size < 0)
        cost = 3 * sum(map(graph.flops_of, graph.nodes)) + _FLOPS_A_VALUE * values
        return max(2, int(_FLOPS_A_PASS * (1 if backward else 3) / max(cost, 1)))


def trace(
    factory: OriginalFactory,
    seed: int,
    name: str,
    tensors: Mapping[str, Tensor],
    check: Callable[[Original], None],
) -> tuple[list[Trace], list[Refusal]]:
    """Return the traces in training and in evaluation, or all that stands in the way.

    `check` is shown each original before it is traced.
    """
    input_spec = factory.source.input_spec
    parameters = parameters_of(name, tensors)

    def attempt(training: bool, is_set_up: bool, may_cross: bool) -> tuple[Tracer, dict[str, Any]]:
        original = factory.fresh(seed, exact=factory.source.kind.is_traced_in_float64)
        check(original)
        if is_set_up:
            with user_traceback():
                original.call(*input_spec.arguments(input_spec.zeros(2)))
        tracer = Tracer(name, input_spec, parameters, training)
        tracer.may_cross |= may_cross
        return tracer, original.trace(tracer, *tracer.arguments)

    # Only a model that needs it may work across the batch, since its numbers are then guessed at.
    # What a model does only once, such as printing, may be beyond a trace. The other checks still
    # hold the last attempt to a model that was never called.
    for way in dict.fromkeys([(False, bool(input_spec.figures)), (False, True), (True, True)]):
        attempts = [attempt(training, *way) for training in (True, False)]
        if not (refusals := [each for tracer, _ in attempts for each in tracer.refusals]):
            return [finished(*each, input_spec.needs_one_output) for each in attempts], []
    return [], refusals


def parameters_of(layer: str, tensors: Mapping[str, Tensor]) -> dict[str, Parameter]:
    return {name: _parameter(layer, name, each) for name, each in tensors.items()}


def _parameter(layer: str, name: str, tensor: Tensor) -> Parameter:
    return Parameter(
        f"{layer}.{name}",
        tensor.value.shape,
        "statistic" if tensor.is_statistic else "weight" if tensor.value.ndim > 1 else "bias",
        Init("imported", 0.0),
        f"{layer}.{tensor.module}" if tensor.module else layer,
        tensor.trainable,
        tensor.l2,
    )


def is_result(label: str) -> bool:
    """Tell a model's outputs and figures from those of its modules."""
    return is_figure(label) or label.partition("/")[0] == OUTPUTS


def finished(tracer: Tracer, results: dict[str, Any], needs_output: bool) -> Trace:
    tracer.enter("results", (), UNKNOWN_PLACE)
    ends = {}
    for label, x in results.items():
        if is_figure(label):
            ends[label] = tracer.cast(tracer.reshape(x, ()), "float").name
        elif isinstance(x, Symbol) and [n % tracer.batch for n in x.shape].count(0) == 1:
            ends |= {label: x.name} if x.shape[0] == tracer.batch else {}
    if OUTPUTS not in ends and needs_output:
        raise CrosstrainError("it must return one tensor, with a row for each example")
    if OUTPUTS not in ends:
        with tracer.tagging("stand_in"):
            ends[OUTPUTS] = tracer.expand(Symbol(tracer, ends[OWN_LOSS]), (tracer.batch, 1)).name
    elif tracer.builder.types[ends[OUTPUTS]].dtype != "float" and not needs_output:
        ends[OUTPUTS] = tracer.cast(results[OUTPUTS], "float").name
    graph = tracer.builder.finish(ends)
    learnt = replace(graph, outputs={k: ends[k] for k in differentiated(ends) if k in ends})
    idle = set(graph.trainable) - learnt.differentiable_in(graph.trainable)
    symbols = ((path, x.name) for path, x in tracer.modules.items() if isinstance(x, Symbol))
    modules = {f"{tracer.name}.{path}": value for path, value in symbols if value in graph.types}
    order = {value: place for place, value in enumerate(graph.types)}
    outputs = dict(sorted(modules.items(), key=lambda item: order[item[1]])) | graph.outputs
    graph = replace(graph.with_frozen(idle), outputs=outputs)
    return Trace(graph, tracer.training, tracer.batch_axes)
