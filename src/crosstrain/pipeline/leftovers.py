"""What can be deleted without losing a result: the cache, and checkpoints that no run needs."""

import os
from collections.abc import Iterator
from pathlib import Path

from crosstrain.files import cache_root
from crosstrain.study.layout import Results, RunFiles
from crosstrain.study.records import RunRecord
from crosstrain.training.checkpoint_folder import unused_journals

# By name, since $CROSSTRAIN_CACHE may be a folder that holds other things too.
CACHE_PARTS = ("envs", "images", "downloads", "pretrained", "features")


def cache_parts() -> list[Path]:
    return [cache_root() / part for part in CACHE_PARTS if (cache_root() / part).exists()]


def old_checkpoints(results: Results) -> Iterator[Path]:
    """Those of each finished run's earlier settings, and all but the last of its present ones.

    An unfinished run keeps all of its own, and so does one with `keep_checkpoints: all`.
    """
    folders = sorted(results.folder.glob("runs/*/*/seed*"))
    records = [RunRecord.read(file) for f in folders if (file := RunFiles(f).record).exists()]
    for record in records:
        folder = results.checkpoints(record.setup.name, record.framework, record.seed)
        old = []
        for file in sorted(folder.glob("*/step-*.safetensors")):
            is_current = file.parent.name == record.keys.trajectory
            keeps_all = record.setup.experiment.keep_checkpoints == "all"
            # One from a longer run stays too, since raising `epochs` again would use it.
            if not (is_current and (keeps_all or file.stem >= f"step-{record.steps:08d}")):
                old.append(file)
        yield from old
        for trajectory in sorted(folder.glob("*")):
            yield from unused_journals(trajectory, leaving=old)


def files_in_use(results: Results) -> set[Path]:
    """What the study's experiments start from, which may be another run's checkpoint."""
    used = set()
    for file in results.folder.glob("runs/*/*/seed*/run.json"):
        experiment = RunRecord.read(file).setup.experiment
        paths = (experiment.resume_from, experiment.weights and experiment.weights.file)
        used |= {path.resolve() for path in paths if path}
    return used


def size_of(path: Path) -> int:
    if not path.is_dir():
        return path.lstat().st_size
    return sum(Path(folder, n).lstat().st_size for folder, _, names in os.walk(path) for n in names)
