"""Choose the device for a job, on the machine that runs it."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from crosstrain import events
from crosstrain.backends import load_info
from crosstrain.backends.info import Device
from crosstrain.errors import CrosstrainError
from crosstrain.locks import locked, take_lock
from crosstrain.study.schema import ExperimentConfig, Framework

_FIELDS = "index,uuid,name,driver_version,compute_cap,compute_mode"
_QUERY = (f"--query-gpu={_FIELDS}", "--format=csv,noheader")
_POLL_S = 0.2
GRANT_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
"""The variables that say which of a machine's GPUs a process may use."""


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str
    capability: str = ""
    mode: str = "Default"

    @property
    def is_exclusive(self) -> bool:
        """Whether it admits only one process at a time."""
        return self.mode.startswith("Exclusive")


@dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...] = ()
    why_none: str = ""


@cache
def survey_gpus() -> Survey:
    if not (tool := shutil.which("nvidia-smi")):
        return Survey(why_none="nvidia-smi is not on PATH, so no NVIDIA driver is in reach")
    try:
        done = subprocess.run([tool, *_QUERY], capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Survey(why_none=f"nvidia-smi failed: {error}")
    if done.returncode:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        return Survey(why_none=f"nvidia-smi failed: {said or f'status {done.returncode}'}")
    rows = (line.split(", ") for line in done.stdout.splitlines())
    gpus = tuple(Gpu(*row) for row in rows if len(row) in (4, 5, 6))
    if not gpus:
        return Survey(why_none="nvidia-smi lists no GPU")
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return _granted_by_slurm(gpus) if os.environ.get("SLURM_JOB_ID") else Survey(gpus)
    if chosen := _allowed(gpus, allowed):
        return Survey(chosen)
    return Survey(why_none=f'CUDA_VISIBLE_DEVICES="{allowed}" hides every GPU')


def _granted_by_slurm(gpus: tuple[Gpu, ...]) -> Survey:
    """Slurm unsets CUDA_VISIBLE_DEVICES in a job with no GPU, and may not hide the cards."""
    granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS") or ""
    # Where it hides the others, those that are left are numbered anew.
    are_all = granted and len(granted.split(",")) == len(gpus)
    if chosen := gpus if are_all else _allowed(gpus, granted):
        return Survey(chosen)
    return Survey(why_none=f"Slurm gave job {os.environ['SLURM_JOB_ID']} no GPU on this node")


def _allowed(gpus: tuple[Gpu, ...], names: str) -> tuple[Gpu, ...]:
    """As CUDA reads the list: indices or starts of UUIDs, up to the first that names nothing."""
    chosen: dict[Gpu, None] = {}
    for name in map(str.strip, names.split(",")):
        found = [g for g in gpus if name == g.index or (len(name) > 4 and g.uuid.startswith(name))]
        if name.startswith("MIG-"):
            # The query lists whole cards only, and a slice is a device of its own.
            found = [replace(gpus[0], uuid=name, name=f"{gpus[0].name} (MIG slice)")]
        if len(found) != 1:
            break
        chosen[found[0]] = None
    return tuple(chosen)


def visible_gpus() -> tuple[Gpu, ...]:
    return survey_gpus().gpus


def choose_device(config: ExperimentConfig) -> Device:
    wanted = config.experiment.execution.device
    if wanted == "cpu":
        return "cpu"
    if wanted == "gpu" and not visible_gpus():
        raise CrosstrainError(
            f"{config.place}.execution.device: gpu, but this machine has none to use: "
            f"{survey_gpus().why_none}. Run it where there is one, or set `device: auto`."
        )
    return "gpu" if visible_gpus() else "cpu"


def why_unsuited(gpu: Gpu, backend: str) -> str | None:
    """Say why a backend's bundled lock cannot use the card."""
    wanted, lock = load_info(backend).GPUS, f"the {backend} lock"
    capability = tuple(map(int, re.findall(r"\d+", gpu.capability)))
    driver = tuple(map(int, re.findall(r"\d+", gpu.driver)))
    card = f"{gpu.name} has compute capability {gpu.capability}"
    if capability and capability < wanted.oldest:
        return "{}, and {} needs {}.{} or later".format(card, lock, *wanted.oldest)
    if wanted.newest and capability > wanted.newest:
        return "{}, and {} has no kernels past {}.{}".format(card, lock, *wanted.newest)
    if driver and driver[0] < wanted.driver:
        return f"the NVIDIA driver is {gpu.driver}, and {lock} needs {wanted.driver} or later"
    return None


def refuse_unsuited_gpus(config: ExperimentConfig, framework: Framework) -> None:
    """Falling back on the CPU would compare one framework's CPU with another's GPU."""
    if framework.lock or framework.python:
        return
    for why in filter(None, (why_unsuited(gpu, framework.backend) for gpu in visible_gpus())):
        raise CrosstrainError(
            f"{config.place}.execution.device: {why}. Set `device: cpu`, hide the card with "
            f"CUDA_VISIBLE_DEVICES, or give {framework.name} a `lock` or `python` that suits it."
        )


@cache
def claim_gpus(count: int) -> tuple[Gpu, ...]:
    """Hold GPUs until this process ends, waiting for as long as other jobs have too many."""
    if count > len(visible_gpus()):
        raise CrosstrainError(
            f"the job needs {count} GPUs, one for each worker, but this machine offers "
            f"{len(visible_gpus())}; lower distribute.workers, or set it to auto"
        )
    # The turn is kept while waiting, or two jobs could each take half of what both need.
    with locked(_claims_folder() / "gpu-turn"):
        held: list[Gpu] = []
        if not _take_free(held, count):
            events.status("waiting for a GPU that another job is using")
            while not _take_free(held, count):
                time.sleep(_POLL_S)
    return tuple(gpu for gpu in visible_gpus() if gpu in held)


def _claims_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"crosstrain-{os.getuid()}"


def _take_free(held: list[Gpu], count: int) -> bool:
    for gpu in visible_gpus():
        lock = _claims_folder() / gpu.uuid.replace("/", "-")
        if len(held) < count and gpu not in held and take_lock(lock) is not None:
            held.append(gpu)
    return len(held) == count
