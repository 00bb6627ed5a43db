"""Describe the machine that a job runs on."""

import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from crosstrain.backends.info import cpu_info, processor
from crosstrain.machine.gpus import Gpu
from crosstrain.results.records import Machine

# Set by the rule that starts a job in a container, which has no git and cannot see its own digest.
IMAGE_VARIABLE = "CROSSTRAIN_IMAGE_DIGEST"
COMMIT_VARIABLE = "CROSSTRAIN_COMMIT"
# The instruction sets by which the frameworks choose their kernels, and so their rounding.
_KERNEL_FLAGS = ("avx", "fma", "amx", "f16c", "asimd", "sve", "bf16")


def describe_machine(label: str | None, gpu: Gpu | None) -> Machine:
    info = cpu_info() or {"model name": _output("sysctl", "-n", "machdep.cpu.brand_string") or ""}
    name = " ".join((info.get("model name") or platform.machine()).split())
    # Virtual machines give one name to several generations of processor.
    generation = ""
    if "model" in info and "cpu family" in info:
        generation = f" (family {info['cpu family']}, model {info['model']})"
    return Machine(
        hardware=label or (gpu.name if gpu else name),
        cpu=name + generation,
        cpu_flags=tuple(sorted(f for f in processor().flags if f.startswith(_KERNEL_FLAGS))),
        cores=os.cpu_count() or 1,
        memory_mb=psutil.virtual_memory().total // 2**20,
        system=platform.platform(),
        gpu=gpu.name if gpu else None,
        gpu_driver=gpu.driver if gpu else None,
        image=os.environ.get(IMAGE_VARIABLE) or running_digest(),
        commit=os.environ.get(COMMIT_VARIABLE) or working_commit(),
    )


@cache
def working_commit() -> str | None:
    return _output("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")


def _output(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
        return done.stdout.strip()
    return None


def digest_file(sif: Path) -> Path:
    return sif.with_suffix(".sha256")


def running_digest() -> str | None:
    """Return the digest of the image that this process runs in, if crosstrain made it."""
    if sif := os.environ.get("SINGULARITY_CONTAINER"):
        with suppress(OSError):
            return digest_file(Path(sif).resolve()).read_text().strip()
    return None
