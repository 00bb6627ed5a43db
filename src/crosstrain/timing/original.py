"""An imported model's own code as a contender, in a plain loop of its own framework.

The layers round it and the loss are that framework's standard operations.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from crosstrain.backends.api import Batch, NetworkSpec, State, StepResult, Update, Value
from crosstrain.backends.base import Backend
from crosstrain.backends.lowering import LOSS
from crosstrain.backends.network import GraphNetwork
from crosstrain.backends.program import Program, Values
from crosstrain.graph.graph import INPUTS, OUTPUTS, OWN_LOSS, Fields, Graph, Input
from crosstrain.graph.operations import BATCH
from crosstrain.importers import load_importer
from crosstrain.importers.factory import ModelSource, make_original
from crosstrain.importers.fragments import entering, leaving
from crosstrain.launch.job import WorkerJob
from crosstrain.models.layer import LayerBuilder
from crosstrain.models.layers.imported import Imported
from crosstrain.models.weights import Tensors
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord
from crosstrain.training.specs import graph_of

_IMPORTED = "imported"


class OriginalNetwork:
    def __init__(
        self, job: WorkerJob, backend: Backend, spec: NetworkSpec, weights: Tensors
    ) -> None:
        self._backend, self._spec, self._seed, self._weights = backend, spec, job.seed, weights
        config = job.config.changed(freeze=())
        self._manifest, self._config = job.manifest, config
        self._pins = ImportRecord.read(ModelFiles(job.graph.parent).record).pins
        self._after = after = self._built(graph_of(config, self._manifest, self._leave_out))
        state, before = self._before.state | after.state, self._before
        given, self._has_loss = before.spec.graph.outputs, config.experiment.loss is not None
        self._trained = before.training(*given), after.training(OUTPUTS if self._has_loss else LOSS)
        self._evaluated = before.evaluation(*given), after.evaluation(OUTPUTS)
        trainable = [name for name in state if name in spec.graph.trainable]
        self._step = self._loop.trainer(spec.groups[0].optimizer, state, trainable, self._loss)
        self._predict = self._loop.predictor(partial(self._outputs, state))

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        fetch = self._backend.fetch_later(self._step(self._taken_by(self._trained, batch.fields)))
        return lambda: StepResult(fetch().item(), 0.0, ())

    def predict(self, fields: Fields) -> Fields:
        return {
            OUTPUTS: self._backend.fetch(self._predict(self._taken_by(self._evaluated, fields)))
        }

    def _taken_by(self, programs: tuple[Program, Program], fields: Fields) -> Values:
        dtype = self._after.ops.dtype
        types = {name: dtype(x.dtype) for p in programs for name, x in p.graph.inputs.items()}
        own = ((name, value) for name, value in fields.items() if name in types)
        return {name: self._backend.put(x.astype(types[name], copy=False)) for name, x in own}

    def _leave_out(self, layer: Imported, builder: LayerBuilder, x: str) -> str:
        """End one graph at the imported layer, and let the other start from its output."""
        prefix, pin = f"{builder.layer}.", self._pins.get(builder.layer)
        self._input_spec, before = entering(builder, x, layer, self._config, self._manifest)
        self._before = self._built(before)
        source = ModelSource.fetched(layer, self._input_spec, builder.place, pin)
        trainable = self._spec.graph.trainable
        self._learning = {n.removeprefix(prefix) for n in trainable if n.startswith(prefix)}
        self._original = make_original(source, builder.outputs, self._seed)
        self._loop = load_importer(layer, "plain").Loop(self._original, self._spec, self._learning)
        self._loop.set_mode(False)
        zeros = self._input_spec.arguments(self._input_spec.zeros(2))
        y = self._original.outputs(list(map(self._backend.put, zeros)))[OUTPUTS]
        given = builder.declare(Input(_IMPORTED, (BATCH, *y.shape[1:]), "float", "features"))
        return leaving(builder, given, layer, self._input_spec)

    def _built(self, graph: Graph) -> GraphNetwork:
        objective = self._spec.objective.built_in or self._spec.objective
        spec = replace(self._spec, graph=graph, objective=objective, groups=())
        network = GraphNetwork(self._backend, spec)
        network.write_state(State({name: self._weights[name] for name in graph.parameters}))
        return network

    def _arguments(self, before: Program, state: Values, arrays: Values) -> tuple[Value, ...]:
        (given,), _ = before(state, [arrays])
        return self._input_spec.arguments(given | {INPUTS: given[OUTPUTS]}, self._backend.ops.cast)

    def _loss(self, state: Values, arrays: Values) -> Value:
        before, after = self._trained
        self._loop.set_mode(training := bool(self._learning))
        results = self._original.results(self._arguments(before, state, arrays), training)
        if self._has_loss:
            return results[OWN_LOSS]
        return after(state, [arrays | {_IMPORTED: results[OUTPUTS]}])[0][0][LOSS]

    def _outputs(self, state: Values, arrays: Values) -> Value:
        before, after = self._evaluated
        self._loop.set_mode(False)
        y = self._original.outputs(self._arguments(before, state, arrays))[OUTPUTS]
        if not self._input_spec.needs_one_output:
            return y
        return after(state, [arrays | {_IMPORTED: y}])[0][0][OUTPUTS]
