"""Train one run, with its trackers beside it."""

import time
from dataclasses import replace
from pathlib import Path

from crosstrain.environments.virtual import Environment
from crosstrain.files import remove, remove_partials
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, StartingJob, WorkerSpec
from crosstrain.results.diverged import mark_if_diverged
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Keys
from crosstrain.results.stamps import remove_stamp
from crosstrain.study.schema import Tracking
from crosstrain.tracking import TENSORBOARD_FOLDER
from crosstrain.tracking.sidecars import tracked


class TrainJob(StartingJob):
    stage = "train"
    is_sharded = True
    folder: Path
    checkpoints: Path
    keys: Keys
    tracking: Tracking | None = None
    spares_checkpoints: bool = False
    """The study asks for no interval, so checkpoints that would slow the run are left out."""
    pinned_steps: tuple[int, ...] = ()
    """Other experiments start from these checkpoints."""
    parity: tuple[Path, ...] = ()
    """The parity records that vouch for this run."""

    def run(self, placement: Placement) -> list[Path]:
        files = RunFiles(self.folder)
        # Nothing of another configuration may stay beside this one's results. A resumed run writes
        # its tables again from its checkpoint, and trackers must not read old ones.
        for stage in ("evaluate", "audit"):
            remove_stamp(self.folder / f"{stage}.stamp")
        made = [files.record, files.steps, files.epochs, files.model]
        scores = (files.evaluation, files.audit, files.mistakes, files.predictions)
        for old in (*made, *scores, self.folder / TENSORBOARD_FOLDER):
            remove(old)
        if not self.config.experiment.execution.profile:
            remove(files.profile)
        remove_partials(self.folder)
        before = time.time()
        with tracked(self, self.results, placement.hardware):
            started_at = placement.started_at + time.time() - before
            run_group(self, replace(placement, started_at=started_at))
        mark_if_diverged(files, files.model)
        return made

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        from crosstrain.stages import train_on_servers, trainer

        (train_on_servers if self.uses_servers else trainer).train(self, worker, rank)

    @property
    def uses_servers(self) -> bool:
        return self.config.experiment.distribute.strategy == "parameter_server"

    @property
    def cache_entries(self) -> list[Path]:
        tracking = [Environment.bundled("tracking").folder] if self.tracking else []
        return super().cache_entries + tracking
