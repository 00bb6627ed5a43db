"""Trace an original into a graph, in training or in evaluation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import OUTPUTS, Graph, Init, Parameter
from crosstrain.graph.high_level import in_default_forms
from crosstrain.graph.operations import BATCH
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.factory import OriginalFactory
from crosstrain.importers.original import Original, Tensor
from crosstrain.importers.tracer import Tracer
from crosstrain.importers.user_code import Refusal, user_traceback

# One pass of a check may take about a second. An activation costs as much as so many FLOPs.
_FLOPS_A_PASS, _FLOPS_A_VALUE = 1.2e10, 200


@dataclass(frozen=True)
class Trace:
    """A graph whose outputs are OUTPUTS and, under each module's name, what that returned."""

    graph: Graph
    training: bool
    batch_axes: Sequence[int]

    @property
    def without_modules(self) -> Graph:
        return self.graph.computing({OUTPUTS: self.graph.outputs[OUTPUTS]})

    def affordable(self, backward: bool = True) -> int:
        """Count the examples that one pass of a check can take."""
        sizes = (math.prod(each.shape) for each in in_default_forms(self.graph).types.values())
        values = sum(-size for size in sizes if size < 0)
        cost = 3 * sum(map(self.graph.flops_of, self.graph.nodes)) + _FLOPS_A_VALUE * values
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
    parameters = {own: _parameter(name, own, each) for own, each in tensors.items()}

    def attempt(training: bool, is_set_up: bool) -> tuple[Tracer, object]:
        original = factory.fresh(seed, exact=factory.source.kind.is_traced_in_float64)
        check(original)
        if is_set_up:
            with user_traceback():
                original.call(*input_spec.arguments(input_spec.zeros(2)))
        tracer = Tracer(name, input_spec, parameters, training)
        return tracer, original.trace(tracer, *tracer.arguments)

    # What a model does only once, such as printing, may be beyond a trace. The other checks still
    # hold the second attempt to a model that was never called.
    for is_set_up in (False, True):
        attempts = [attempt(training, is_set_up) for training in (True, False)]
        if not (refusals := [each for tracer, _ in attempts for each in tracer.refusals]):
            return [_finished(*each) for each in attempts], []
    return [], refusals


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


def _finished(tracer: Tracer, output: object) -> Trace:
    if not isinstance(output, Symbol) or tracer.builder.shape(output.name)[:1] != (BATCH,):
        raise CrosstrainError("it must return one tensor, with a row for each example")
    graph = tracer.builder.finish({OUTPUTS: output.name})
    idle = set(graph.trainable) - graph.differentiable_in(graph.trainable)
    symbols = ((path, x.name) for path, x in tracer.modules.items() if isinstance(x, Symbol))
    modules = {f"{tracer.name}.{path}": value for path, value in symbols if value in graph.types}
    order = {value: place for place, value in enumerate(graph.types)}
    outputs = dict(sorted(modules.items(), key=lambda item: order[item[1]])) | graph.outputs
    graph = replace(graph.with_frozen(idle), outputs=outputs)
    return Trace(graph, tracer.training, tracer.batch_axes)
