"""What can be deleted without losing a result: the cache, and checkpoints that no run needs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from crosstrain.data.sources.remote import download_folder
from crosstrain.environments.images import Image
from crosstrain.environments.virtual import Environment
from crosstrain.files import PARTIAL_SUFFIX, cache_root, remove
from crosstrain.launch.job import WorkerJob
from crosstrain.locks import hold, hold_file, take_lock
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.pipeline.plan import Plan
from crosstrain.results.layout import Results, RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.stages.train import TrainJob
from crosstrain.training.checkpoint_folder import unused_journals

# By name, since $CROSSTRAIN_CACHE may be a folder that holds other things too.
CACHE_PARTS = ("envs", "images", "downloads", "pretrained", "features")
# For features, whose names only the job that makes them can work out.
_EVERY_ENTRY = "every"


def cache_parts() -> list[Path]:
    return [cache_root() / part for part in CACHE_PARTS if (cache_root() / part).exists()]


def hold_what_jobs_need(plan: Plan) -> None:
    """A job holds what it uses, but between two jobs only the invocation is there to."""
    for planned in plan.pending():
        job, environments = planned.spec.job, [planned.environment]
        environments += filter(None, planned.member_environments)
        if isinstance(job, EnvironmentJob):
            environments = [Environment(job.name, job.lock)]
        elif isinstance(job, DownloadJob) and job.hub_model:
            hold(job.hub_model.folder)
        elif isinstance(job, DownloadJob | PrepareJob) and job.dataset:
            for part in (each for each in job.dataset.parts.values() if each.is_remote):
                hold(download_folder(part))
            if job.dataset.hub_tokenizer:
                hold(job.dataset.hub_tokenizer.folder)
        elif isinstance(job, WorkerJob):
            for backbone in pretrained_backbones(job.config.model):
                hold(backbone.file)
            if job.config.experiment.cache_features:
                hold(cache_root() / "features" / _EVERY_ENTRY)
            if job.config.experiment.distribute.spark:
                hold(Environment.bundled("spark").folder)
            if isinstance(job, TrainJob) and job.tracking:
                environments.append(Environment.bundled("tracking"))
        for each in environments:
            hold(Image(each).sif if plan.deployment.uses_apptainer else each.folder)


def clear_cache_part(part: Path) -> list[Path]:
    """Delete what no process holds, and return the entries that are left."""
    groups: dict[Path, list[Path]] = {hold_file(part / _EVERY_ENTRY): []}
    # Nothing says whose a draft is, or a file that the user fetched by hand, so they come last.
    unowned = [*part.glob(f".*{PARTIAL_SUFFIX}"), *part.glob("manual")]
    for entry in sorted(set(part.iterdir()).difference(unowned)):
        groups.setdefault(hold_file(entry), []).append(entry)
    for file, entries in groups.items():
        if (lock := take_lock(file)) is not None:
            for entry in (*(each for each in entries if each != file), file):
                remove(entry)
            os.close(lock)
        elif file.stem == _EVERY_ENTRY:
            break
    if not any(part.glob("*.held")):
        for entry in unowned:
            remove(entry)
    left = sorted(entry for entry in part.iterdir() if entry.suffix not in (".held", ".lock"))
    with suppress(OSError):
        part.rmdir()
    return left


def old_checkpoints(results: Results) -> Iterator[Path]:
    """List each finished run's checkpoints, but for the last one of its present settings.

    An unfinished run keeps all of its own, and so does one with `keep_checkpoints: all`.
    """
    folders = sorted(results.folder.glob("runs/*/*/seed*"))
    records = [RunRecord.read(file) for f in folders if (file := RunFiles(f).record).exists()]
    for record in records:
        folder = results.checkpoints(record.config.name, record.framework, record.seed)
        old = []
        for file in sorted(folder.glob("*/step-*.safetensors")):
            is_current = file.parent.name == record.keys.trajectory
            keeps_all = record.config.experiment.keep_checkpoints == "all"
            # One from a longer run stays too, since raising `epochs` again would use it.
            if not (is_current and (keeps_all or file.stem >= f"step-{record.steps:08d}")):
                old.append(file)
        yield from old
        for trajectory in sorted(folder.glob("*")):
            yield from unused_journals(trajectory, leaving=old)


def files_in_use(results: Results) -> set[Path]:
    """List what the study's experiments start from, which may be another run's checkpoint."""
    used = set()
    for file in results.folder.glob("runs/*/*/seed*/run.json"):
        experiment = RunRecord.read(file).config.experiment
        paths = (experiment.resume_from, experiment.weights and experiment.weights.file)
        used |= {path.resolve() for path in paths if path}
    return used
