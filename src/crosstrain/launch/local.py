"""Run a job in its framework's environment, and see it to its end."""

from dataclasses import dataclass

from crosstrain import events
from crosstrain.launch import slurm, spark
from crosstrain.launch.job import AnyWorkerJob
from crosstrain.launch.joblog import JobLog
from crosstrain.launch.processes import Processes
from crosstrain.launch.ranks import launcher_of, local_processes, roles_of, worker_count
from crosstrain.launch.remote import run_remotely
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.launch.specs import (
    WorkerRequest,
    assign,
    fork_server,
    refuse_unsupported,
    worker_command,
    worker_variables,
)
from crosstrain.launch.supervisor import Supervisor
from crosstrain.machine.cores import divide_cores
from crosstrain.scratch import scratch_folder


@dataclass(frozen=True)
class Allocation:
    """The job that starts the workers was given these resources."""

    threads: int
    log: JobLog
    started_at: float
    hardware: str | None = None
    cores: tuple[int, ...] = ()
    """It is empty when the job is not pinned."""
    lock: int | None = None
    """Workers inherit it, so that it is held for as long as any of them lives."""


def run_workers(job: AnyWorkerJob, allocation: Allocation) -> None:
    launcher = launcher_of(job)
    if launcher == "local":
        _run_locally(job, allocation)
        return
    refuse_unsupported(job.config, job.framework, None)
    remote = slurm.launcher(job, allocation.threads) if launcher == "slurm" else spark.launcher(job)
    request = WorkerRequest(
        job=job,
        threads=remote.threads,
        hardware=allocation.hardware,
        on_one_machine=remote.on_one_machine,
    )
    run_remotely(remote, request, allocation.log, allocation.lock)


def _run_locally(job: AnyWorkerJob, allocation: Allocation) -> None:
    roles, workers = roles_of(job), worker_count(job)
    # A coordinator, its evaluator and its servers get a share of the cores, if one is to spare.
    shares = max(workers, min(local_processes(job), allocation.threads))
    cores = divide_cores(allocation.cores, shares)
    spare = cores[-1] if shares > workers else allocation.cores
    threads = threads_of_each(allocation.threads, shares)
    _warn_of_few_cores(job, allocation.threads, shares)
    request = WorkerRequest(job=job, threads=threads, hardware=allocation.hardware)
    with scratch_folder() as scratch, Processes() as processes:
        rendezvous = Rendezvous(scratch, len(roles))
        spec, gpus = assign(request, workers, allocation.started_at, rendezvous.folder)
        for rank, role in enumerate(roles):
            own = spare if role.worker is None else cores[role.worker]
            gpu = gpus[role.worker] if gpus and role.worker is not None else None
            command, variables = worker_command(spec, rank, own), worker_variables(spec, gpu)
            server = fork_server(spec, own, variables)
            processes.start(rank, command, variables, allocation.lock, server=server)
        Supervisor(roles, rendezvous, allocation.log).follow(processes)


def threads_of_each(granted: int, shares: int) -> int:
    return max(1, granted // shares)


def _warn_of_few_cores(job: AnyWorkerJob, granted: int, shares: int) -> None:
    threads, wanted = threads_of_each(granted, shares), job.config.experiment.execution.thread_limit
    if local_processes(job) > granted:
        count = len(roles_of(job))
        events.warn(f"{count} processes share {granted} core(s), so their speed means little")
    elif wanted and wanted > threads:
        each = " to each worker" if shares > 1 else ""
        events.warn(f"execution.threads is {wanted}, but only {threads} were granted{each}")
