"""A job's content key, from what it really reads. Its plan key may have had to guess."""

from collections.abc import Callable
from pathlib import Path

from crosstrain.backends.info import Device
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import WorkerJob
from crosstrain.pipeline.graph_keys import graph_key
from crosstrain.pipeline.keys import evaluation_key, experiment_keys, key_of
from crosstrain.pipeline.planned import JobSpec
from crosstrain.results.layout import Results
from crosstrain.results.records import ImportRecord, Keys
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import ExperimentConfig


def settle(
    spec: JobSpec, of_file: Callable[[Path], str], device: Callable[[ExperimentConfig], Device]
) -> JobSpec:
    """Fill in the files that other jobs have now written, and the kind of device for parity."""
    if isinstance(spec.job, AuditJob) and spec.imported:
        # Training clears its stamp, so the run need not be in its key.
        record = ImportRecord.read(spec.imported)
        content = key_of(spec.content, record.graph, sorted(record.sources.values()))
        return spec.model_copy(update={"content": content})
    if spec.upstream or spec.imported:
        spec = _with_upstream(spec, of_file)
    if isinstance(spec.job, ParityJob):
        content = key_of(spec.content, sorted(spec.job.digests.values()), device(spec.job.config))
        spec = spec.model_copy(update={"content": content})
    return spec


def _with_upstream(spec: JobSpec, of_file: Callable[[Path], str]) -> JobSpec:
    job, results = spec.job, Results(spec.results)
    assert isinstance(job, WorkerJob) and spec.inputs and spec.version and spec.software
    real = {each.named: each.digest(results, of_file) for each in spec.upstream}
    inputs = spec.inputs.model_copy(update={"files": spec.inputs.files | real})
    backend, experiment = job.framework.backend, job.config.experiment
    version, content, software, graph = spec.version, spec.content, spec.software, inputs.graph

    def keys_with(graph: str | None) -> Keys:
        own = experiment_keys(job.config, inputs.model_copy(update={"graph": graph}))
        return own.of_run(backend, version, job.seed, software)

    if spec.imported:
        record = ImportRecord.read(spec.imported)
        if job.seed not in record.weights:
            raise CrosstrainError(f"{spec.imported}: it has no weights for seed {job.seed}")
        version = key_of(version, record.weights[job.seed])
        graph = graph_key(record, job, keys_with)
        content = key_of(content, graph, version)
    keys = keys_with(graph)

    moved = {each.named: each.locate(results) for each in spec.upstream}
    if experiment.resume_from in moved:
        experiment = experiment.model_copy(update={"resume_from": moved[experiment.resume_from]})
    if experiment.weights and experiment.weights.file in moved:
        weights = experiment.weights.model_copy(update={"file": moved[experiment.weights.file]})
        experiment = experiment.model_copy(update={"weights": weights})
    changes: dict[str, object] = {
        "config": job.config.model_copy(update={"experiment": experiment}),
        "digests": {moved.get(file, file): digest for file, digest in inputs.files.items()},
    }
    if isinstance(job, TrainJob):
        changes |= {"keys": keys, "checkpoints": job.checkpoints.with_name(keys.trajectory)}
        content = keys.result
    elif isinstance(job, EvaluateJob):
        content = evaluation_key(keys.result, backend)
    return spec.model_copy(update={"job": job.model_copy(update=changes), "content": content})
