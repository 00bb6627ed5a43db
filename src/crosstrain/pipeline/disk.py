"""How much disk a study's runs will take, and whether it is there."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.files import size_of
from crosstrain.model.graph import build_graph
from crosstrain.pipeline.jobs import Checked
from crosstrain.training.blueprints import optimizer_groups
from crosstrain.training.schedules import Course

# A row of steps.csv and its copy in the last checkpoint, and a file's header or a run's record.
_STEP_BYTES, _HEADER_BYTES = 170, 4000


def bytes_needed(experiment: Checked, checkpoint_folders: Iterable[Path]) -> int:
    """For the runs with these checkpoint folders, less what those hold already."""
    setup, manifest = experiment.setup, read_manifest(experiment.data)
    graph, course = build_graph(setup, manifest), Course(setup.experiment, manifest.count("train"))
    weights = 4 * sum(tensor.size for tensor in graph.tensors.values()) + _HEADER_BYTES
    slots = 4 * sum(
        len(group.slots) * graph.tensors[name].size
        for group in optimizer_groups(setup, graph)
        for name in group.tensors
    )
    written = -(-course.total_steps // course.in_steps(setup.experiment.checkpoint_every))
    keep = setup.experiment.keep_checkpoints
    checkpoints = (written if keep == "all" else min(written, keep)) * (weights + slots)
    results = weights + _HEADER_BYTES + _STEP_BYTES * course.total_steps
    held = (size_of(folder) if folder.exists() else 0 for folder in checkpoint_folders)
    return sum(results + max(0, checkpoints - each) for each in held)


def describe_need(needed: int, folder: Path) -> str:
    """Fails if the disk that holds `folder` lacks the room."""
    free = shutil.disk_usage(folder).free
    text = f"the runs will add up to {decimal(needed)} to {folder}, which has {decimal(free)} free"
    if needed > free:
        raise CrosstrainError(f"{text}; lower keep_checkpoints, or free some space")
    return text
