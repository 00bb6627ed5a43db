"""A job's content key, from what it really reads. Its plan key may have had to guess."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from crosstrain.backends.info import Device
from crosstrain.errors import CrosstrainError
from crosstrain.files import key_of
from crosstrain.importers.data_reads import DataRecord
from crosstrain.launch.job import WorkerJob
from crosstrain.pipeline.keys import evaluation_key, experiment_keys
from crosstrain.pipeline.planned import JobSpec, RunInputs
from crosstrain.results.layout import ModelFiles, Results
from crosstrain.results.records import ImportRecord
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.datasets import Dataset
from crosstrain.study.schema import ExperimentConfig

_OF_THE_CODE = ("args", "packages", "lock", "python")


def settle(
    spec: JobSpec, of_file: Callable[[Path], str], device: Callable[[ExperimentConfig], Device]
) -> JobSpec:
    """Fill in the files that other jobs have now written, and the kind of device for parity."""
    if isinstance(spec.job, AuditJob):
        # Training removes the audit's stamp, so the run need not be in its key.
        record = ImportRecord.read(ModelFiles(spec.job.graph.parent).record)
        content = key_of(spec.content, record.graph, sorted(record.sources.values()))
        return spec.model_copy(update={"content": content})
    if spec.unsettled:
        spec = _with_upstream(spec, spec.unsettled, of_file)
    if isinstance(spec.job, ParityJob):
        content = key_of(spec.content, sorted(spec.job.digests.values()), device(spec.job.config))
        spec = spec.model_copy(update={"content": content})
    return spec


def _with_upstream(spec: JobSpec, run: RunInputs, of_file: Callable[[Path], str]) -> JobSpec:
    job, results = cast(WorkerJob, spec.job), Results(spec.job.results)
    real = {each.named: each.digest(results, of_file) for each in run.upstream}
    inputs = run.inputs.model_copy(update={"files": run.inputs.files | real})
    experiment, version, content, graph = job.config.experiment, run.version, spec.content, None
    if run.imported:
        record = ImportRecord.read(run.imported)
        if job.seed not in record.weights:
            raise CrosstrainError(f"{run.imported}: it has no weights for seed {job.seed}")
        version, graph = key_of(version, record.weights[job.seed]), record.graph
        if experiment.precision.startswith("mixed_") and record.mixed_tags:
            graph = key_of(graph, record.mixed_tags)
        content = key_of(content, graph, version)
    keyed = job.config
    if run.called:
        # The examples alone count: not the code, arguments or packages that gave them.
        inputs = inputs.model_copy(update={"source": DataRecord.read(run.called).digest})
        bare = {key: Dataset.model_fields[key].default for key in _OF_THE_CODE}
        keyed = keyed.model_copy(update={"dataset": keyed.dataset.model_copy(update=bare)})
        content = key_of(content, inputs.source)
    own = replace(experiment_keys(keyed, inputs, graph), data=job.data.name)
    keys = own.of_run(job.framework.backend, version, job.seed, run.software)
    config, moved = job.config, {each.named: each.locate(results) for each in run.upstream}
    if experiment.resume_from in moved:
        config = config.changed(resume_from=moved[experiment.resume_from])
    if experiment.weights and experiment.weights.file in moved:
        weights = experiment.weights.model_copy(update={"file": moved[experiment.weights.file]})
        config = config.changed(weights=weights)
    changes: dict[str, object] = {
        "config": config,
        "digests": {moved.get(file, file): digest for file, digest in inputs.files.items()},
    }
    if isinstance(job, TrainJob):
        changes |= {"keys": keys, "checkpoints": job.checkpoints.with_name(keys.trajectory)}
        content = keys.result
    elif isinstance(job, EvaluateJob):
        content = evaluation_key(keys.result, job.framework.backend)
    return spec.model_copy(update={"job": job.model_copy(update=changes), "content": content})
