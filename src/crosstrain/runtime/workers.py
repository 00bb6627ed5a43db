"""Run a piece of work in its framework's environment, and see it to its end."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from crosstrain import events
from crosstrain.runtime import slurm, spark
from crosstrain.runtime.assignments import (
    Commission,
    assign,
    refuse_unsupported,
    worker_command,
    worker_variables,
)
from crosstrain.runtime.cores import divide_cores
from crosstrain.runtime.joblog import JobLog
from crosstrain.runtime.meetings import Meeting
from crosstrain.runtime.processes import Processes
from crosstrain.runtime.remote import run_remotely
from crosstrain.runtime.supervision import Supervisor
from crosstrain.runtime.teams import launcher_of, local_processes, members_of, worker_count
from crosstrain.training.work import AnyWork


@dataclass(frozen=True)
class Allotment:
    """What the job that starts the workers was given."""

    threads: int
    log: JobLog
    started_at: float
    hardware: str | None = None
    cores: tuple[int, ...] = ()
    """Empty when the job is not pinned."""
    lock: int | None = None
    """Workers inherit it, so that it is held for as long as any of them lives."""


def run_work(work: AnyWork, allotment: Allotment) -> None:
    launcher = launcher_of(work)
    if launcher == "local":
        _run_locally(work, allotment)
        return
    refuse_unsupported(work.setup, work.framework, None)
    launch = slurm.launch(work, allotment.threads) if launcher == "slurm" else spark.launch(work)
    commission = Commission(
        work=work,
        threads=launch.threads,
        hardware=allotment.hardware,
        on_one_machine=launch.on_one_machine,
    )
    run_remotely(launch, commission, allotment.log, allotment.lock)


def _run_locally(work: AnyWork, allotment: Allotment) -> None:
    members, workers = members_of(work), worker_count(work)
    # A coordinator, its evaluator and its servers get a share of the cores, if one is to spare.
    shares = max(workers, min(local_processes(work), allotment.threads))
    cores = divide_cores(allotment.cores, shares)
    spare = cores[-1] if shares > workers else allotment.cores
    threads = _threads_of_each(work, allotment.threads, shares)
    commission = Commission(work=work, threads=threads, hardware=allotment.hardware)
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as scratch, Processes() as processes:
        meeting = Meeting(Path(scratch), len(members))
        assignment, gpus = assign(commission, workers, allotment.started_at, meeting.folder)
        for rank, member in enumerate(members):
            own = spare if member.worker is None else cores[member.worker]
            gpu = gpus[member.worker] if gpus and member.worker is not None else None
            command = worker_command(assignment, rank, own)
            processes.start(rank, command, worker_variables(assignment, gpu), allotment.lock)
        Supervisor(members, meeting, allotment.log).follow(processes)


def _threads_of_each(work: AnyWork, granted: int, shares: int) -> int:
    threads, wanted = max(1, granted // shares), work.setup.experiment.execution.threads
    if local_processes(work) > granted:
        count = len(members_of(work))
        events.warn(f"{count} processes share {granted} core(s), so their speed means little")
    elif wanted and wanted > threads:
        each = " to each worker" if shares > 1 else ""
        events.warn(f"execution.threads is {wanted}, but only {threads} were granted{each}")
    return threads
