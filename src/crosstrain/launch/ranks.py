"""Which processes a job takes."""

from dataclasses import dataclass
from typing import Literal

from crosstrain.launch.job import WorkerJob
from crosstrain.machine.gpus import visible_gpus

DEFAULT_THREADS = 4
WORKER_MEMORY_MB = 8000
EVERY_CORE = 2**16
"""No machine has so many, and Snakemake lowers a job's threads to `--cores`."""


@dataclass(frozen=True)
class Role:
    name: str
    worker: int | None = None
    """The worker's index. None for a rank that takes no steps, and so has no GPU."""


def worker_count(job: WorkerJob) -> int:
    if not job.is_sharded:
        return 1
    experiment = job.config.experiment
    if experiment.distribute.workers != "auto":
        return experiment.distribute.workers
    return 1 if experiment.execution.device == "cpu" else max(1, len(visible_gpus()))


def launcher_of(job: WorkerJob) -> Literal["local", "slurm", "spark"]:
    launcher = job.config.experiment.distribute.launcher if job.is_sharded else "local"
    # A Slurm job of one task is an ordinary job, whose worker needs no step of its own.
    return "local" if launcher == "slurm" and len(roles_of(job)) == 1 else launcher


def roles_of(job: WorkerJob) -> tuple[Role, ...]:
    """List the job's processes in order of rank."""
    workers = [Role(f"worker {index}", index) for index in range(worker_count(job))]
    if not job.uses_servers:
        return tuple(workers)
    count = job.config.experiment.distribute.servers or 1
    servers = [Role(f"server {index}") for index in range(count)]
    return (Role("coordinator"), Role("evaluator"), *workers, *servers)


def local_processes(job: WorkerJob) -> int:
    """Count the shares of the job's threads and memory. Ranks that take no steps share one."""
    if launcher_of(job) != "local":
        return 1
    return worker_count(job) + (1 if job.uses_servers else 0)


def threads_wanted(job: WorkerJob, processes: int | None = None) -> int:
    execution = job.config.experiment.execution
    if execution.threads == "all":
        return EVERY_CORE
    return (execution.threads or DEFAULT_THREADS) * (processes or local_processes(job))
