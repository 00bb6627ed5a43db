"""Choose the device for a job, on the machine that runs it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

from crosstrain.backends.support import Device
from crosstrain.errors import CrosstrainError
from crosstrain.study.schema import Setup


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    if not (tool := shutil.which("nvidia-smi")):
        return ()
    query = [tool, "--query-gpu=index,uuid,name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = [] if done.returncode else [line.split(", ") for line in done.stdout.splitlines()]
    gpus = tuple(Gpu(*row) for row in rows if len(row) == 4)
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return tuple(gpu for gpu in gpus if {gpu.index, gpu.uuid} & set(allowed.split(",")))


def choose_device(setup: Setup) -> Device:
    wanted = setup.experiment.execution.device
    if wanted == "gpu" and not visible_gpus():
        raise CrosstrainError(
            f"{setup.place}.execution.device: gpu, but nvidia-smi shows none on this machine"
        )
    return "gpu" if wanted != "cpu" and visible_gpus() else "cpu"
