"""What a run's keys take from an imported model's graph."""

from collections.abc import Callable
from contextlib import suppress

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import WorkerJob
from crosstrain.pipeline.keys import key_of
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import ImportRecord, Keys, RunRecord
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.train import TrainJob
from crosstrain.training.numerics import Trained


def graph_key(record: ImportRecord, job: WorkerJob, keys_with: Callable[[str], Keys]) -> str:
    """Join the graph's digest and that of the tags which count in the job's precision.

    Version 0.2 had no tags. Its float32 runs keep their keys, and `training/numerics.py` says which
    of them were wrong.
    """
    if job.config.experiment.precision.startswith("mixed_"):
        return key_of(record.graph, record.mixed_tags) if record.mixed_tags else record.graph
    if not record.tags:
        return record.graph
    tagged = key_of(record.graph, record.tags)
    old, new = (keys_with(each).trajectory for each in (record.graph, tagged))
    return record.graph if _is_under_way(job, old, new) else tagged


def _is_under_way(job: WorkerJob, old: str, new: str) -> bool:
    """Say whether the job's run has sound steps on the `old` trajectory."""
    if not isinstance(job, TrainJob | EvaluateJob):
        return False
    files = RunFiles(job.run if isinstance(job, TrainJob) else job.output)
    with suppress(CrosstrainError):
        is_old = RunRecord.read(files.record).keys.trajectory == old
        return is_old and not Trained.of(files, job.data).fault
    if not isinstance(job, TrainJob):
        return False
    return job.checkpoints.with_name(old).exists() and not job.checkpoints.with_name(new).exists()
