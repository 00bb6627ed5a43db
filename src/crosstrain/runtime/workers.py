"""Run a piece of work in its framework's environment, and see it to its end."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from crosstrain.backends import load_settings
from crosstrain.backends.support import Device
from crosstrain.errors import CrosstrainError
from crosstrain.runtime.cores import divide_cores
from crosstrain.runtime.devices import choose_device, claim_gpus, visible_gpus
from crosstrain.runtime.environments import Environment
from crosstrain.runtime.joblog import JobLog
from crosstrain.runtime.machine import describe_machine, processor
from crosstrain.runtime.meetings import Meeting
from crosstrain.runtime.processes import Processes
from crosstrain.runtime.supervision import Supervisor
from crosstrain.runtime.teams import member_names, worker_count
from crosstrain.study.records import Placement
from crosstrain.study.schema import Framework, Setup
from crosstrain.training.work import AnyWork, Assignment

# Variables that change a framework's kernels or threads. Those that a backend sets are overridden,
# and the rest are recorded.
_STEERING = ("TF_", "FLAGS_", "MKL_", "OMP_", "KMP_", "ONEDNN_", "DNNL_", "XLA_", "NVIDIA_TF32")
_SECRET_WORDS = ("TOKEN", "KEY", "SECRET", "PASS", "TF_VAR_")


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


def refuse_unsupported(setup: Setup, framework: Framework, device: Device | None) -> None:
    if why := load_settings(framework.backend).refusal(setup.experiment, device):
        raise CrosstrainError(
            f"{setup.place}.{why}. Change it, or leave {framework.name} out of this experiment's "
            "`frameworks`."
        )


def assign(work: AnyWork, threads: int, started_at: float, hardware: str | None) -> Assignment:
    """For workers on this machine, with `threads` each."""
    device = choose_device(work.setup)
    refuse_unsupported(work.setup, work.framework, device)
    inherited = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_STEERING) and not any(word in name for word in _SECRET_WORDS)
    }
    preset = work.setup.experiment.execution.preset
    chosen = load_settings(work.framework.backend).variables(preset, device, threads, processor())
    return Assignment(
        work=work,
        machine=describe_machine(hardware, visible_gpus()[0] if device == "gpu" else None),
        placement=Placement(
            device=device, threads=threads, workers=worker_count(work), settings=inherited | chosen
        ),
        started_at=started_at,
        members=len(member_names(work)),
    )


def run_work(work: AnyWork, allotment: Allotment) -> None:
    names, workers = member_names(work), worker_count(work)
    threads = _threads_of_each(work, allotment.threads, workers)
    assignment = assign(work, threads, allotment.started_at, allotment.hardware)
    environment = Environment.of(work.framework, assignment.placement.device)
    environment.build()
    on_gpu = assignment.placement.device == "gpu"
    waiting_since = time.time()
    gpus = claim_gpus(workers) if on_gpu else ()
    if gpus:
        # The wait for another job's GPU is no part of this one's start-up.
        started_at = assignment.started_at + time.time() - waiting_since
        machine = describe_machine(allotment.hardware, gpus[0])
        assignment = assignment.model_copy(update={"machine": machine, "started_at": started_at})
    cores = divide_cores(allotment.cores, workers)
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as scratch, Processes() as processes:
        meeting = Meeting(Path(scratch), len(names))
        meeting.assignment.write_text(assignment.model_dump_json(exclude_none=True), "utf-8")
        for rank in range(len(names)):
            command = [*environment.command, "worker", str(meeting.assignment), f"--rank={rank}"]
            command += [f"--parent={os.getpid()}", "--cores", *map(str, cores[rank])]
            variables = os.environ | assignment.placement.settings
            if gpus:
                variables["CUDA_VISIBLE_DEVICES"] = gpus[rank].uuid
            processes.start(rank, command, variables, allotment.lock)
        Supervisor(names, meeting, allotment.log).follow(processes)


def _threads_of_each(work: AnyWork, granted: int, workers: int) -> int:
    threads, wanted = max(1, granted // workers), work.setup.experiment.execution.threads
    if workers > granted:
        print(f"warning: {workers} workers share {granted} core(s), so their speed means little")
    elif wanted and wanted > threads:
        each = " to each worker" if workers > 1 else ""
        print(f"warning: execution.threads is {wanted}, but only {threads} were granted{each}")
    return threads
