"""The audit: put a run's trained weights back into the original, and compare it with its graph."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from crosstrain import events
from crosstrain.errors import naming
from crosstrain.graph.graph import Graph
from crosstrain.importers.factory import ModelSource, OriginalFactory, values_of
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.proof.comparison import Proof, describe_failure
from crosstrain.importers.proof.feed import ExampleFeed, start_in_float64
from crosstrain.importers.proof.rehearsal import Batching
from crosstrain.importers.tracing import Trace
from crosstrain.importers.user_code import ModelFailed
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, WorkerJob, WorkerSpec
from crosstrain.models.model import imported_layers
from crosstrain.models.weights import read_weights
from crosstrain.objectives import objective_of
from crosstrain.results.diverged import mark_if_diverged
from crosstrain.results.layout import ModelFiles, RunFiles
from crosstrain.results.records import (
    AuditRecord,
    Comparison,
    ImportRecord,
    TracedLayer,
    Traces,
)
from crosstrain.study.datasets import Dataset
from crosstrain.training.parity.errors import worst_of
from crosstrain.training.transforms import Preprocessing

_MOST_EXAMPLES, _MOST_BATCHES = 512, 16
# A pass costs this much whatever its size.
_NODES_A_SECOND, _WEIGHTS_A_SECOND = 1000, 2e7


class AuditJob(WorkerJob):
    """`framework` is the one that the model is written in, whichever trained the run."""

    stage = "audit"
    folder: Path

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        audit, comparisons, failure = _Audit(self, worker), list[Comparison](), None
        for name, traced in Traces.read(ModelFiles(self.graph.parent).traces).layers.items():
            steps = audit.steps(name, traced)
            try:
                comparisons += (each for step in steps for each in step)
            except ModelFailed as error:
                failure = f"with its trained weights, {' '.join(str(error).split())}"
        if first := next((each for each in comparisons if not each.ok), None):
            failure = describe_failure(first, "with its trained weights")
        record = AuditRecord(comparisons=tuple(worst_of(comparisons)), failure=failure)
        record.write(RunFiles(self.folder).audit)
        if failure:
            events.warn(f"the audit fails: {failure}")

    def run(self, placement: Placement) -> list[Path]:
        files = RunFiles(self.folder)
        if not mark_if_diverged(files, files.audit):
            run_group(self, placement)
        return [files.audit]

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [*self.config.code_files]


class _Audit:
    def __init__(self, job: AuditJob, worker: WorkerSpec) -> None:
        self._job, self._manifest, graph = job, job.manifest, Graph.read(job.graph)
        self._weights = read_weights(RunFiles(job.folder).model, graph.parameters.values())
        self._preprocessing = Preprocessing.of(job.config, graph.normalisation)
        objective = objective_of(job.config.experiment, self._manifest)
        threads = worker.placement.threads
        self._backend, self._spec = start_in_float64(job.framework.backend, objective, threads)

    def steps(self, name: str, traced: TracedLayer) -> Iterator[list[Comparison]]:
        """Make the original at once, since a failure there says nothing about the run."""
        job, before = self._job, Graph.from_json(traced.before)
        layer = imported_layers(job.config.model)[name]
        input_spec = InputSpec.of(job.config, self._manifest, name, before.out_shape)
        pin = ImportRecord.read(ModelFiles(job.graph.parent).record).pins.get(name)
        spec = replace(self._spec, graph=before)
        data = job.examples("train"), self._manifest, self._preprocessing
        feed = ExampleFeed(self._backend, spec, *data, self._weights)
        place = f"models.{job.config.experiment.model}"
        source = ModelSource.fetched(layer, input_spec, place, pin)
        habits = traced.is_lazy, traced.scratch, traced.counters
        factory = OriginalFactory(source, spec.objective.outputs, *habits)
        with naming(source.place):
            original = factory.fresh(job.seed, feed(2), exact=True)
        tensors = {n: self._weights.get(f"{name}.{n}", x) for n, x in values_of(original).items()}
        proof = Proof(self._backend, self._spec, name, input_spec, traced.to_input)
        forms = [(traced.training, True, traced.batch_axes)]
        forms += [(traced.evaluation, False, traced.evaluation_batch_axes)]
        traces = [Trace(Graph.from_json(text), mode, axes) for text, mode, axes in forms if text]
        most = min(traces[0].affordable(), _MOST_EXAMPLES)
        size = min(most, max(Batching.of(job.config.experiment).training_sizes(self._manifest)))
        graph = traces[0].graph
        overhead = len(graph.nodes) / _NODES_A_SECOND + graph.parameter_count / _WEIGHTS_A_SECOND
        count = max(1, min(most // size, _MOST_BATCHES, int(1 / (overhead or 1))))
        backward = proof.goes_backward(traces[0]), False
        return (
            proof.step(original, trace, tensors, feed(size, n * size), n, back).comparisons
            for n in range(count)
            for trace, back in zip(traces, backward, strict=False)
        )
