"""Run a piece of work in its framework's environment, and see it to its end."""

import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from crosstrain.backends import load_settings
from crosstrain.backends.support import Device
from crosstrain.errors import CrosstrainError
from crosstrain.runtime.devices import choose_device, visible_gpus
from crosstrain.runtime.environments import Environment
from crosstrain.runtime.joblog import JobLog
from crosstrain.runtime.machine import describe_machine, processor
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


def assign(work: AnyWork, allotment: Allotment) -> Assignment:
    device = choose_device(work.setup)
    refuse_unsupported(work.setup, work.framework, device)
    preset, wanted = work.setup.experiment.execution.preset, work.setup.experiment.execution.threads
    if wanted and wanted > allotment.threads:
        print(f"warning: execution.threads is {wanted}, but only {allotment.threads} were granted")
    inherited = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_STEERING) and not any(word in name for word in _SECRET_WORDS)
    }
    settings = load_settings(work.framework.backend)
    chosen = settings.variables(preset, device, allotment.threads, processor())
    return Assignment(
        work=work,
        machine=describe_machine(
            allotment.hardware, visible_gpus()[0] if device == "gpu" else None
        ),
        placement=Placement(device=device, threads=allotment.threads, settings=inherited | chosen),
        started_at=allotment.started_at,
    )


def run_work(work: AnyWork, allotment: Allotment) -> None:
    assignment = assign(work, allotment)
    environment = Environment.of(work.framework, assignment.placement.device)
    environment.build()
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as scratch:
        file = Path(scratch) / "assignment.json"
        file.write_text(assignment.model_dump_json(exclude_none=True), encoding="utf-8")
        worker = subprocess.Popen(
            [*environment.command, "worker", str(file)],
            env=os.environ | assignment.placement.settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            pass_fds=[] if allotment.lock is None else [allotment.lock],
        )
        _follow(worker, allotment.log)


def _follow(worker: "subprocess.Popen[str]", log: JobLog) -> None:
    """Pass signals on and wait, since the worker saves a checkpoint before it ends."""
    stops = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, lambda *_: worker.terminate()) for number in stops]
    explanation: list[str] = []
    assert worker.stdout
    for line in worker.stdout:
        if explanation or line.startswith("error: "):
            explanation.append(line.removeprefix("error: "))
        else:
            log.line(line.rstrip("\n"))
    status = worker.wait()
    for number, handler in zip(stops, before, strict=True):
        signal.signal(number, handler)
    if status:
        raise CrosstrainError("".join(explanation).strip() or describe_exit(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"the worker failed with status {status}"
    hint = "; the machine may have run out of memory" if status == -signal.SIGKILL else ""
    return f"the worker was ended by {signal.Signals(-status).name}{hint}"
