"""Which processes a piece of work takes."""

from dataclasses import dataclass
from typing import Literal

from crosstrain.backends.roles import Roles
from crosstrain.runtime.devices import visible_gpus
from crosstrain.training.work import Training, Work

# Parity checks and exports are one process's work, whatever the experiment's `distribute` says.
_SHARDED_STAGES = ("train", "evaluate", "predict")


@dataclass(frozen=True)
class Member:
    name: str
    worker: int | None = None
    """Its number among the workers. None for one that takes no steps, and so has no GPU."""


def _is_sharded(work: Work) -> bool:
    return getattr(work, "stage", None) in _SHARDED_STAGES


def uses_servers(work: Work) -> bool:
    strategy = work.setup.experiment.distribute.strategy
    return isinstance(work, Training) and strategy == "parameter_server"


def worker_count(work: Work) -> int:
    if not _is_sharded(work):
        return 1
    experiment = work.setup.experiment
    if experiment.distribute.workers != "auto":
        return experiment.distribute.workers
    return 1 if experiment.execution.device == "cpu" else max(1, len(visible_gpus()))


def launcher_of(work: Work) -> Literal["local", "slurm", "spark"]:
    launcher = work.setup.experiment.distribute.launcher if _is_sharded(work) else "local"
    # A Slurm job of one task is an ordinary job, whose worker needs no step of its own.
    return "local" if launcher == "slurm" and len(members_of(work)) == 1 else launcher


def members_of(work: Work) -> tuple[Member, ...]:
    """In order of rank."""
    workers = [Member(f"worker {index}", index) for index in range(worker_count(work))]
    if not uses_servers(work):
        return tuple(workers)
    roles = Roles(len(workers), work.setup.experiment.distribute.servers or 1)
    servers = [Member(f"server {index}") for index in range(roles.server_count)]
    return (Member("coordinator"), Member("evaluator"), *workers, *servers)


def local_processes(work: Work) -> int:
    """The job's threads and memory, in workers' shares. All that take no steps have one share."""
    return worker_count(work) + uses_servers(work) if launcher_of(work) == "local" else 1
