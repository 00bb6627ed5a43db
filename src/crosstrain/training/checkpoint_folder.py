"""The checkpoints of one run: which are written, which are kept, and which it goes on from."""

import json
import os
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from crosstrain import events
from crosstrain.backends.api import AVERAGE, Group, State
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk, remove_partials
from crosstrain.graph.graph import Graph
from crosstrain.models.weights import read_weights
from crosstrain.results.layout import checkpoint_name, checkpoint_step
from crosstrain.results.records import Timing
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.checkpoints import (
    BEST,
    Checkpoint,
    DamagedCheckpoint,
    Header,
    JournalPart,
    Origin,
    journal_of,
    read_checkpoint,
    write_checkpoint,
)
from crosstrain.training.history import History
from crosstrain.training.schedule import Schedule

MOST_SHARE_OF_TIME = 0.05
_ROW_BYTES, _SMALL_HISTORY_BYTES = 80, 4096
# What a checkpoint takes on an ordinary disk, and a total that is not worth saving.
_SYNC_S, _BYTES_PER_S, _NEGLIGIBLE_S = 0.003, 2e8, 0.05


class CheckpointFolder:
    def __init__(
        self, folder: Path, keep: int | Literal["all"] = "all", pinned: Collection[int] = ()
    ) -> None:
        """`pinned` are the steps that other experiments start from, which are kept besides."""
        self.folder, self._keep, self._pinned = folder, keep, pinned
        self._journal = f"history-{uuid.uuid4().hex[:8]}.jsonl"
        self._journalled = (0, 0)
        self._written = 0

    def newest(self, origin: Origin, last_step: int) -> Checkpoint | None:
        """Find the checkpoint to go on from. A run finished in other conditions starts again."""
        finished = None
        for checkpoint in self._sound(last_step):
            earlier = checkpoint.header.origin
            if checkpoint.header.ends_run(last_step) and not earlier.is_timed_like(origin):
                # With no step left there would be nothing to time under the new conditions.
                finished = earlier
            elif not (finished and earlier.is_timed_like(finished)):
                return checkpoint
        return None

    def can_afford(self, size: int, timing: Timing) -> bool:
        """Say whether one more checkpoint of `size` bytes leaves them a small share of the run."""
        cost = _SYNC_S + size / _BYTES_PER_S
        work = timing.warmup_s + timing.training_s + timing.input_wait_s + timing.evaluation_s
        is_negligible = (self._written + 1) * cost <= _NEGLIGIBLE_S
        return is_negligible or timing.checkpoint_s + cost <= MOST_SHARE_OF_TIME * work

    def save(self, header: Header, state: State, history: History, *, is_last: bool) -> None:
        step, weights = header.position.step, sum(v.nbytes for v in state.weights.values())
        if not self._written:
            remove_partials(self.folder)
        # Were each to repeat all the rows before it, a run's writes would be quadratic.
        size = _ROW_BYTES * (len(history) + len(history.epochs))
        if not is_last and size > max(weights / 8, _SMALL_HISTORY_BYTES):
            header = header.model_copy(update={"journal": self._extend_journal(history)})
            history = History(None, history.epochs[-1:], history.tally)
        write_checkpoint(self.folder / checkpoint_name(step), Checkpoint(header, state, history))
        self._written += 1
        if self._keep != "all":
            unpinned = [f for f in self._files(step) if checkpoint_step(f) not in self._pinned]
            for path in unpinned[self._keep :]:
                path.unlink(missing_ok=True)
        if is_last:
            for path in unused_journals(self.folder):
                path.unlink()

    def _extend_journal(self, history: History) -> JournalPart:
        steps, epochs = self._journalled
        rows = {
            "steps": history.steps(steps).tolist(),
            "epochs": [row.cells for row in history.epochs[epochs:]],
        }
        path = self.folder / self._journal
        with explaining_full_disk(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(json.dumps(rows).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        self._journalled = len(history), len(history.epochs)
        return JournalPart(name=self._journal, size=path.stat().st_size)

    def _files(self, last_step: int) -> list[Path]:
        """The newest is first. Those beyond `last_step` are a longer run's, and are left alone."""
        steps = {path: checkpoint_step(path) for path in self.folder.glob("step-*")}
        kept = {path: n for path, n in steps.items() if n is not None and n <= last_step}
        return sorted(kept, key=kept.__getitem__, reverse=True)

    def _sound(self, last_step: int) -> Iterator[Checkpoint]:
        for path in self._files(last_step):
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint as error:
                events.warn(f"{error}; falling back to the checkpoint before it, if any")
            else:
                if not checkpoint.header.fault:
                    yield checkpoint


def unused_journals(folder: Path, leaving: Collection[Path] = ()) -> list[Path]:
    """List the journals that no checkpoint reads, once those in `leaving` are gone."""
    journals = list(folder.glob("history-*.jsonl"))
    staying = (path for path in folder.glob("step-*") if journals and path not in leaving)
    used = set(map(journal_of, staying))
    return [path for path in journals if path.name not in used]


def given_checkpoint(
    config: ExperimentConfig, graph: Graph, groups: tuple[Group, ...], schedule: Schedule
) -> Checkpoint | None:
    """Read the experiment's `resume_from`, once it is known to fit."""
    path, place = config.experiment.resume_from, f"{config.place}.resume_from"
    if path is None:
        return None
    try:
        checkpoint = read_checkpoint(path)
        read_weights(path, graph.parameters.values())
    except CrosstrainError as error:
        raise CrosstrainError(f"{place}: {error}") from None
    header = checkpoint.header
    slots = {f"{name}:{slot}" for group in groups for name in group.tensors for slot in group.slots}
    stored = {name for name in checkpoint.state.slots if not name.endswith((AVERAGE, BEST))}
    before = Schedule(header.origin.config.experiment, header.origin.dataset.count("train"))
    if set(checkpoint.state.weights) != set(graph.parameters):
        cause = "it holds layers that this model lacks"
    elif differing := sorted(slots ^ stored):
        cause = f'its optimizer state is not this experiment\'s: they differ in "{differing[0]}"'
    elif _columns(header.origin.config) != _columns(config):
        cause = "its history has other metrics than this experiment's"
    elif before.steps_per_epoch != schedule.steps_per_epoch:
        cause = f"its epochs had {before.steps_per_epoch} steps, not {schedule.steps_per_epoch}"
    elif header.position.step > schedule.total_steps:
        cause = (
            f"it is at step {header.position.step}, past this run's {schedule.total_steps} steps"
        )
    else:
        return checkpoint
    raise CrosstrainError(f"{place}: {path}: {cause}; to take its weights alone, use `weights`")


def _columns(config: ExperimentConfig) -> tuple[object, ...]:
    experiment = config.experiment
    return (experiment.objective or not experiment.loss) and config.objective, *experiment.metrics
