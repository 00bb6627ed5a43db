"""What can be deleted without losing a result: the cache, and checkpoints that no run needs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from crosstrain.environments.images import Image
from crosstrain.files import PARTIAL_SUFFIX, cache_root, remove
from crosstrain.launch.job import EVERY_FEATURE
from crosstrain.locks import hold, hold_file, take_lock
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.results.layout import Results, RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.training.checkpoint_folder import unused_journals

# By name, since $CROSSTRAIN_CACHE may be a folder that holds other things too.
CACHE_PARTS = ("envs", "images", "downloads", "pretrained", "features")


def cache_parts() -> list[Path]:
    return [cache_root() / part for part in CACHE_PARTS if (cache_root() / part).exists()]


def hold_what_jobs_need(jobs: Iterable[PlannedJob], *, as_images: bool) -> None:
    """A job holds what it uses, but between two jobs only the invocation is there to."""
    for planned in jobs:
        environments = filter(None, (planned.environment, *planned.member_environments))
        own = (Image(each).sif if as_images else each.folder for each in environments)
        for entry in (*own, *planned.spec.job.cache_entries):
            hold(entry)


def clear_cache_part(part: Path) -> list[Path]:
    """Delete what no process holds, and return the entries that are left."""
    groups: dict[Path, list[Path]] = {hold_file(part / EVERY_FEATURE): []}
    # Nothing says whose a draft is, or a file that the user fetched by hand, so they come last.
    unowned = [*part.glob(f".*{PARTIAL_SUFFIX}"), *part.glob("manual")]
    for entry in sorted(set(part.iterdir()).difference(unowned)):
        groups.setdefault(hold_file(entry), []).append(entry)
    for file, entries in groups.items():
        if (lock := take_lock(file)) is not None:
            for entry in (*(each for each in entries if each != file), file):
                remove(entry)
            os.close(lock)
        elif file.stem == EVERY_FEATURE:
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
