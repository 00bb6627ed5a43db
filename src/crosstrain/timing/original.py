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
from crosstrain.graph.graph import OUTPUTS, Fields, Graph, Input
from crosstrain.graph.operations import BATCH
from crosstrain.importers import load_importer, original_class
from crosstrain.importers.factory import ModelSource, make_original
from crosstrain.importers.fragments import in_layout
from crosstrain.importers.input_spec import InputSpec
from crosstrain.launch.job import WorkerJob
from crosstrain.models.layer import LAYOUT, LayerBuilder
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
        self._trained = before.training(OUTPUTS), after.training(LOSS)
        evaluated = before.evaluation(OUTPUTS), after.evaluation(OUTPUTS)
        trainable = [name for name in state if name in spec.graph.trainable]
        loss = partial(self._forward, self._trained, bool(self._learning))
        self._step = self._loop.trainer(spec.groups[0].optimizer, state, trainable, loss)
        self._predict = self._loop.predictor(partial(self._forward, evaluated, False, state))

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        dtype = self._after.ops.dtype
        types = {name: dtype(x.dtype) for p in self._trained for name, x in p.graph.inputs.items()}
        arrays = {
            name: self._backend.put(value.astype(types[name], copy=False))
            for name, value in batch.fields.items()
            if name in types
        }
        fetch = self._backend.fetch_later(self._step(arrays))
        return lambda: StepResult(fetch().item(), 0.0, ())

    def predict(self, fields: Fields) -> Fields:
        outputs = self._predict({name: self._backend.put(x) for name, x in fields.items()})
        return {OUTPUTS: self._backend.fetch(outputs)}

    def _leave_out(self, layer: Imported, builder: LayerBuilder, x: str) -> str:
        """End one graph at the imported layer, and let the other start from its output."""
        kind = original_class(layer)
        layout, prefix = kind.layout, f"{builder.layer}."
        x = in_layout(builder, x, LAYOUT, layout)
        self._before = self._built(before := builder.finish({OUTPUTS: x}))
        self._input_spec = InputSpec.of(
            self._config, self._manifest, builder.layer, before.out_shape
        )
        pin = self._pins.get(builder.layer)
        source = ModelSource.fetched(layer, self._input_spec, builder.place, pin)
        trainable = self._spec.graph.trainable
        self._learning = {n.removeprefix(prefix) for n in trainable if n.startswith(prefix)}
        original = make_original(source, builder.outputs, self._seed)
        self._loop = load_importer(layer, "plain").Loop(original, self._spec, self._learning)
        y = self._call(self._backend.put(self._input_spec.zeros(2)), False)
        given = builder.declare(Input(_IMPORTED, (BATCH, *y.shape[1:]), "float", "features"))
        return in_layout(builder, given, layout, LAYOUT)

    def _call(self, x: Value, training: bool) -> Value:
        return self._loop.call(self._input_spec.arguments(x, self._backend.ops.cast), training)

    def _built(self, graph: Graph) -> GraphNetwork:
        network = GraphNetwork(self._backend, replace(self._spec, graph=graph, groups=()))
        network.write_state(State({name: self._weights[name] for name in graph.parameters}))
        return network

    def _forward(
        self, programs: tuple[Program, Program], training: bool, state: Values, arrays: Values
    ) -> Value:
        def result(program: Program, given: Values) -> Value:
            (outputs,), _ = program(state, [given])
            return next(iter(outputs.values()))

        y = self._call(result(programs[0], arrays), training)
        return result(programs[1], arrays | {_IMPORTED: y})
