"""Which processes a piece of work takes."""

from typing import Literal

from crosstrain.runtime.devices import visible_gpus
from crosstrain.training.work import Work

# Parity checks and exports are one process's work, whatever the experiment's `distribute` says.
_SHARDED_STAGES = ("train", "evaluate", "predict")


def _is_sharded(work: Work) -> bool:
    return getattr(work, "stage", None) in _SHARDED_STAGES


def worker_count(work: Work) -> int:
    if not _is_sharded(work):
        return 1
    experiment = work.setup.experiment
    if experiment.distribute.workers != "auto":
        return experiment.distribute.workers
    return 1 if experiment.execution.device == "cpu" else max(1, len(visible_gpus()))


def launcher_of(work: Work) -> Literal["local", "slurm", "spark"]:
    return work.setup.experiment.distribute.launcher if _is_sharded(work) else "local"


def member_names(work: Work) -> tuple[str, ...]:
    """One for each process, in order of rank."""
    return tuple(f"worker {index}" for index in range(worker_count(work)))


def local_processes(work: Work) -> int:
    """Those that compute on the machine that runs the job."""
    return worker_count(work) if launcher_of(work) == "local" else 1
