"""The model stage for a model with imported layers, in their framework's environment."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from crosstrain import events, hub
from crosstrain.data.roles import field_of
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import remove, sha256_of
from crosstrain.graph.graph import INPUTS, OUTPUTS, PENALTY, Graph, Normalisation
from crosstrain.importers import fragments, modules
from crosstrain.importers.factory import ModelSource, OriginalFactory, values_of
from crosstrain.importers.original import Original
from crosstrain.importers.proof.checks import ImportChecks
from crosstrain.importers.proof.comparison import Proof, describe_failure
from crosstrain.importers.proof.feed import ExampleFeed, start_in_float64
from crosstrain.importers.proof.rehearsal import Batching
from crosstrain.importers.reads import ReadWatch, adopted, changes_since
from crosstrain.importers.tracing import Trace, trace
from crosstrain.importers.user_code import ModelFailed
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, WorkerJob, WorkerSpec
from crosstrain.models.layer import LayerBuilder
from crosstrain.models.layers.imported import Imported
from crosstrain.models.model import is_covered, name_layers
from crosstrain.models.weights import Tensors, initial_value, write_weights
from crosstrain.objectives import objective_of
from crosstrain.report.parity_table import write_parity_table
from crosstrain.results.layout import ModelFiles, Results, folder_name
from crosstrain.results.migrations import inherited_digests
from crosstrain.results.records import Comparison, HubPin, ImportRecord, TracedLayer, Traces
from crosstrain.study.datasets import Dataset
from crosstrain.training.ids import check_ids, followed_by
from crosstrain.training.parity.errors import worst_of
from crosstrain.training.specs import graph_of
from crosstrain.training.transforms import Preprocessing
from crosstrain.wording import counted, listed

_VARIES = (
    "{} differs {}, and is not among the model's weights; register it as a buffer of floats or a "
    "weight that does not train"
)


class ImportingJob(WorkerJob):
    """Imports a model. `framework` is the one that the model is written in."""

    stage = "importing"
    study_file: Path
    seeds: tuple[int, ...]
    batchings: tuple[Batching, ...] = ()
    """The batch sizes of the other experiments that share the import."""
    key: str = ""
    pins: dict[str, HubPin] = {}
    """What an earlier import of this model read from the hub."""
    experiments: tuple[str, ...] = ()
    """The experiments that share the import."""
    imports: dict[str, str] = {}
    """The study's imports, for parity.csv."""

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        files, importer = ModelFiles(self.graph.parent), _Importer(self, worker)
        try:
            with naming(self.study_file):
                graph = graph_of(self.config, importer.manifest, importer)
                weights = {seed: importer.write_weights(graph, seed, files) for seed in self.seeds}
        except _StoredImportStands:
            return
        if INPUTS not in graph.inputs:
            raise CrosstrainError(
                f"{self.study_file}: {self.config.place}.model_inputs: the model never reads "
                f'"{field_of(importer.manifest, INPUTS)}"; put a field that it reads first'
            )
        current = set(map(files.weights, weights.values()))
        for stale in set(files.folder.glob("*.safetensors")) - current:
            remove(stale)
        source = replace(graph.inputs[INPUTS], normalisation=importer.normalisation)
        sources = {name: each.factory.source for name, each in importer.checks.items()}
        imports = {name: each.input_spec.shape for name, each in sources.items()}
        graph = replace(graph, inputs=graph.inputs | {INPUTS: source}, imports=imports)
        folders = (self.results / "runs" / folder_name(name) for name in self.experiments)
        runs = (file for folder in folders for file in folder.glob("*/seed*/run.json"))
        inherited = inherited_digests(graph, files, runs)
        graph.write(self.graph)
        Traces(layers=importer.traced).write(files.traces)
        read = {*modules.local_files(), *(f for each in sources.values() for f in each.layer.files)}
        ImportRecord(
            backend=self.framework.backend,
            graph=inherited.get(graph.digest, graph.digest),
            inherited=inherited,
            mixed_tags=graph.precision_digest,
            weights=weights,
            sources={file: sha256_of(file) for file in sorted(read)},
            reads=importer.watch.reads(read),
            key=self.key,
            pins=importer.pins,
            must_train=importer.must_train,
            comparisons=tuple(worst_of(sorted(importer.comparisons, key=lambda each: each.ok))),
            versions=importer.backend.versions,
        ).write(files.record)

    def run(self, placement: Placement) -> list[Path]:
        files = ModelFiles(self.graph.parent)
        run_group(self, placement)
        record = ImportRecord.read(files.record)
        if first := record.proof(self.config.name).failure:
            write_parity_table(Results(self.results), (), self.imports)
            weights = "perturbed weights" if first.step else "its starting weights"
            place = f"{self.study_file}: models.{self.config.experiment.model}"
            raise CrosstrainError(f"{place}: {describe_failure(first, f'with {weights}')}.")
        error = max(each.error for each in record.comparisons)
        events.note(f"it matches its original in float64, with a largest error of {error:.1g}")
        starts = map(files.weights, set(record.weights.values()))
        return [self.graph, files.record, files.traces, *starts]

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [*self.config.code_files]


class _StoredImportStands(Exception):
    """The model's code lacks a file that it once read, and all else is as it was."""


@dataclass
class _Importer:
    """Called for each imported layer while the model's graph is built."""

    job: ImportingJob
    worker: WorkerSpec
    checks: dict[str, ImportChecks] = field(default_factory=dict)
    traced: dict[str, TracedLayer] = field(default_factory=dict)
    pins: dict[str, HubPin] = field(default_factory=dict)
    must_train: dict[str, str] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    normalisation: Normalisation | None = None
    _weights: Tensors = field(default_factory=dict)
    _constants: dict[str, Tensors] = field(default_factory=dict)

    def __post_init__(self) -> None:
        job, placement = self.job, self.worker.placement
        self.manifest, self.watch = job.manifest, ReadWatch(placement.settings)
        objective = objective_of(job.config.experiment, self.manifest)
        self.backend, self._spec = start_in_float64(
            job.framework.backend, objective, placement.threads
        )

    def __call__(self, layer: Imported, builder: LayerBuilder, x: str) -> str:
        name = builder.layer
        input_spec, before = fragments.entering(builder, x, layer, self.job.config, self.manifest)
        source = ModelSource.fetched(layer, input_spec, builder.place, self.job.pins.get(name))
        if layer.hub_model:
            self.pins[name] = hub.pin_of(layer.hub_model)
        with naming(source.place):
            with self._unless_a_file_is_absent():
                factory = OriginalFactory.tried_out(source, builder.outputs, self.job.seed)
            loading = factory.loading
            self.normalisation = self.normalisation or loading.normalisation
            self.must_train |= {f"{name}.{own}": why for own, why in loading.must_train.items()}
            for note in loading.notes:
                events.note(f"{source.place}: {note}")
            traces = self._proven_traces(factory, builder, before)
            for note in _notes_on(traces[1].without_modules):
                events.note(f"{source.place}: {note}")
            graphs = [self._finished(name, each.without_modules) for each in traces]
        held = self._frozen_tensors(builder, graphs)
        training, evaluation = (fragments.frozen(each, held) for each in graphs)
        trains = bool(self.traced[name].training)
        given = {INPUTS if label == OUTPUTS else label: x for label, x in before.outputs.items()}
        outputs = fragments.attach(builder, given, training if trains else None, evaluation)
        if PENALTY in outputs and (earlier := builder.further_outputs.get(PENALTY)):
            outputs[PENALTY] = builder.add(earlier, outputs[PENALTY])
        y = outputs.pop(OUTPUTS)
        builder.further_outputs |= outputs
        events.note(f"imported {name}: {counted(len(training.nodes), 'operation')}")
        return fragments.leaving(builder, y, layer, input_spec)

    def write_weights(self, graph: Graph, seed: int, files: ModelFiles) -> str:
        """Return the digest that names the file, since pretrained weights serve every seed."""
        weights, digest = dict(self._weights), hashlib.sha256()
        for name, checks in self.checks.items() if seed != self.job.seed else ():
            with naming(checks.factory.source.place):
                weights |= {f"{name}.{n}": x for n, x in self._start_of(name, seed).items()}
        weights = {n: weights[n].astype(np.float32) for n in graph.parameters if n in weights}
        for name, value in weights.items():
            digest.update(name.encode() + value.tobytes())
        write_weights(files.weights(digest.hexdigest()[:16]), weights)
        return digest.hexdigest()[:16]

    def _proven_traces(
        self, factory: OriginalFactory, builder: LayerBuilder, before: Graph
    ) -> list[Trace]:
        name, seed, original = builder.layer, self.job.seed, factory.fresh(self.job.seed)
        tensors, self._constants[name] = original.tensors(), original.constants()
        del original
        start = {own: each.value for own, each in tensors.items()}
        self._weights |= {f"{name}.{own}": value for own, value in start.items()}
        repeats = partial(self._check_constants, name, "each time that the model is made")
        traces, refusals = trace(factory, seed, name, tensors, repeats)
        preprocessing = Preprocessing.of(self.job.config, self.normalisation)
        if traces:
            whole = followed_by(before, traces[1].graph)
            check_ids(whole, self.job.data, self.manifest, preprocessing, lambda: self._weights)
        used = traces[1:] if traces and self._is_wholly_frozen(builder, traces) else traces
        to_input = bool(before.trainable) and factory.source.input_spec.dtype == "float"
        proof = Proof(self.backend, self._spec, name, factory.source.input_spec, to_input)
        watching = self.watch.watching if _is_called(factory) else nullcontext
        feed = self._feed(before, preprocessing)
        checks = ImportChecks(factory, proof, feed, used, seed, start, watching)
        batchings = {Batching.of(self.job.config.experiment), *self.job.batchings}
        self.comparisons += checks.comparisons(refusals, batchings, self.manifest)
        self.checks[name] = checks
        self.traced[name] = TracedLayer(
            before=before.to_json(),
            training=used[0].graph.to_json() if used[0].training else None,
            evaluation=used[-1].graph.to_json(),
            batch_axes=tuple(used[0].batch_axes),
            evaluation_batch_axes=tuple(used[-1].batch_axes),
            counters=factory.counters,
            is_lazy=factory.is_lazy,
            scratch=factory.scratch,
            to_input=to_input,
        )
        return traces

    def _start_of(self, name: str, seed: int) -> Tensors:
        checks = self.checks[name]
        with checks.watching():
            original = checks.factory.fresh(seed)
        self._check_constants(name, "from seed to seed", original)
        start = values_of(original)
        del original
        is_sound = all(each.ok for each in self.comparisons)
        if is_sound and _is_called(checks.factory) and not checks.holds_for(seed, start):
            raise CrosstrainError(_VARIES.format("something in it", "from seed to seed"))
        return start

    def _check_constants(self, name: str, when: str, original: Original) -> None:
        for own, value in original.constants().items():
            if not np.array_equal(value, self._constants[name].get(own, value), equal_nan=True):
                raise CrosstrainError(_VARIES.format(own, when))

    @contextmanager
    def _unless_a_file_is_absent(self) -> Iterator[None]:
        """Only running the code tells an optional file from one that was not pulled."""
        try:
            yield
        except ModelFailed as error:
            file = ModelFiles(self.job.graph.parent).record
            with suppress(CrosstrainError):
                stored = ImportRecord.read(file)
                differs, _, absent = changes_since(stored, sha256_of)
                is_lacking = isinstance(error.__context__, OSError | ImportError) or any(
                    each.name in str(error) for each in absent.values()
                )
                if absent and is_lacking and not differs and stored.key == self.job.key:
                    reads = adopted(stored.reads, absent)
                    stored.model_copy(update={"reads": reads}).write(file)
                    events.note(f"{listed(absent)}: absent, so the stored import stands")
                    raise _StoredImportStands from None
            raise

    def _frozen_tensors(self, builder: LayerBuilder, graphs: list[Graph]) -> set[str]:
        names = {name for graph in graphs for name in graph.parameters}
        globs = self.job.config.experiment.freeze
        return {name for name in names if builder.is_frozen or is_covered(name, globs)}

    def _is_wholly_frozen(self, builder: LayerBuilder, traces: list[Trace]) -> bool:
        graphs = [each.without_modules for each in traces]
        held = self._frozen_tensors(builder, graphs)
        weights = {n for n, each in graphs[0].parameters.items() if each.kind != "statistic"}
        return builder.is_frozen or bool(held and weights <= held)

    def _finished(self, name: str, graph: Graph) -> Graph:
        is_last = name == name_layers(self.job.config.model)[-1].name
        if not (is_last and self._spec.objective.takes_logits):
            return graph
        return fragments.with_logits(graph, self.manifest.objective == "multi_label")

    def _feed(self, before: Graph, preprocessing: Preprocessing) -> ExampleFeed:
        typed = (each for name, each in before.parameters.items() if name not in self._weights)
        weights = self._weights | {each.name: initial_value(each, self.job.seed) for each in typed}
        spec = replace(self._spec, graph=before)
        examples = self.job.examples("train")
        return ExampleFeed(self.backend, spec, examples, self.manifest, preprocessing, weights)


def _notes_on(evaluation: Graph) -> Iterator[str]:
    model = replace(evaluation, updates={}).computing(evaluation.predictions)
    crossing = (e for e in model.nodes if "mixes" in e.tags or e.op in ("batch_sum", "batch_size"))
    if model.predicts and (node := next(crossing, None)):
        place = node.scope.line or node.layer
        yield f"a prediction depends on its batch, and so on `eval_batch_size` ({place})"
    if changed := evaluation.updates.keys() & model.parameters.keys():
        yield f"it changes {listed(sorted(changed))} in evaluation too; only training keeps that"


def _is_called(factory: OriginalFactory) -> bool:
    return getattr(factory.source.layer, "call", None) is not None
