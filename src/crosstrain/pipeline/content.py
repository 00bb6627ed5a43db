"""A job's content key, from what it really reads. Its plan key may have had to guess."""

from collections.abc import Callable
from pathlib import Path

from crosstrain.backends.support import Device
from crosstrain.pipeline.jobs import Job
from crosstrain.pipeline.keys import evaluation_key, experiment_keys, key_of
from crosstrain.study.layout import Results
from crosstrain.study.schema import Setup
from crosstrain.training.work import Comparing, Evaluating, Training, Work


def settle(job: Job, of_file: Callable[[Path], str], device: Callable[[Setup], Device]) -> Job:
    """Fill in the files that other runs have now written, and the kind of device for parity."""
    if job.upstream:
        job = _with_upstream(job, of_file)
    if isinstance(job.duty, Comparing):
        content = key_of(job.content, sorted(job.duty.digests.values()), device(job.duty.setup))
        job = job.model_copy(update={"content": content})
    return job


def _with_upstream(job: Job, of_file: Callable[[Path], str]) -> Job:
    work, results = job.duty, Results(job.results)
    assert isinstance(work, Work) and job.inputs and job.version and job.software
    real = {each.named: each.digest(results, of_file) for each in job.upstream}
    inputs = job.inputs.model_copy(update={"files": job.inputs.files | real})
    backend, experiment = work.framework.backend, work.setup.experiment
    keys = experiment_keys(work.setup, inputs).of_run(backend, job.version, work.seed, job.software)

    moved = {each.named: each.locate(results) for each in job.upstream}
    if experiment.resume_from in moved:
        experiment = experiment.model_copy(update={"resume_from": moved[experiment.resume_from]})
    if experiment.weights and experiment.weights.file in moved:
        weights = experiment.weights.model_copy(update={"file": moved[experiment.weights.file]})
        experiment = experiment.model_copy(update={"weights": weights})
    changes: dict[str, object] = {
        "setup": work.setup.model_copy(update={"experiment": experiment}),
        "digests": {moved.get(file, file): digest for file, digest in inputs.files.items()},
    }
    content = job.content
    if isinstance(work, Training):
        changes |= {"keys": keys, "checkpoints": work.checkpoints.with_name(keys.trajectory)}
        content = keys.result
    elif isinstance(work, Evaluating):
        content = evaluation_key(keys.result, backend)
    return job.model_copy(update={"duty": work.model_copy(update=changes), "content": content})
