"""What a backend says about itself before its framework is imported."""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Protocol

from crosstrain.study.experiments import Experiment, Precision, Preset

Device = Literal["cpu", "gpu"]
COMPILED_VARIABLE = "CROSSTRAIN_COMPILED"
"""A folder in which the workers of one invocation may share what they compile."""

# Whole names, since run.json is shared, and a prefix would also match other programs' secrets.
_STEERING = """
    OMP_NUM_THREADS OMP_DYNAMIC OMP_PLACES OMP_PROC_BIND OMP_SCHEDULE OMP_THREAD_LIMIT
    OMP_WAIT_POLICY KMP_AFFINITY KMP_BLOCKTIME KMP_HW_SUBSET MKL_NUM_THREADS MKL_DOMAIN_NUM_THREADS
    MKL_DYNAMIC MKL_CBWR MKL_DEBUG_CPU_TYPE MKL_ENABLE_INSTRUCTIONS MKL_THREADING_LAYER
    ONEDNN_MAX_CPU_ISA ONEDNN_CPU_ISA_HINTS ONEDNN_DEFAULT_FPMATH_MODE
    ONEDNN_PRIMITIVE_CACHE_CAPACITY DNNL_MAX_CPU_ISA DNNL_CPU_ISA_HINTS DNNL_DEFAULT_FPMATH_MODE
    DNNL_PRIMITIVE_CACHE_CAPACITY NVIDIA_TF32_OVERRIDE
"""
SHARED_STEERING = frozenset(_STEERING.split())

# glibc hands large blocks back to the kernel, so each step would fault all its pages in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**24),
    # A thread's own arena would hand them back all the same.
    "MALLOC_ARENA_MAX": "1",
}
# It would also cache the scraps from aligning each tensor, and they fragment a heap that is kept.
NO_CACHED_SCRAPS = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
_M_MMAP_THRESHOLD = -3


def hand_back_freed_memory() -> None:
    """Undo KEEP_FREED_MEMORY for large blocks. Call it before the framework is imported."""
    # With oneDNN, TensorFlow would keep them in a pool of its own. The kernels stay the same.
    os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "1"
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


@dataclass(frozen=True)
class Processor:
    vendor: str
    flags: frozenset[str]


@cache
def cpu_info() -> dict[str, str]:
    """Read what Linux says of the first core. Other systems give nothing."""
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        pairs = (line.partition(":") for line in first.splitlines())
        return {key.strip(): value.strip() for key, _, value in pairs}
    return {}


def processor() -> Processor:
    info = cpu_info()
    flags = info.get("flags") or info.get("Features", "")
    return Processor(info.get("vendor_id", ""), frozenset(flags.split()))


@dataclass(frozen=True)
class KernelOptions:
    device: Device
    threads: int
    preset: Preset = "tuned"
    precision: Precision = "float32"
    deterministic: bool = True

    @classmethod
    def of(cls, experiment: Experiment, device: Device, threads: int) -> "KernelOptions":
        execution = experiment.execution
        return cls(device, threads, execution.preset, experiment.precision, execution.deterministic)


@dataclass(frozen=True)
class Gpus:
    """The cards that a bundled lock has kernels for, by compute capability."""

    oldest: tuple[int, int]
    driver: int
    """The first major version that runs the lock's CUDA."""
    newest: tuple[int, int] | None = None
    """None if newer cards compile the kernels for themselves."""


class Info(Protocol):
    """A backend's `info` module."""

    PACKAGE: str
    """The framework's name on the package index, whose version is part of a run's key."""
    GPUS: Gpus
    STEERING: frozenset[str]
    """The variables known to change its kernels or threads. A run records those that are set."""

    def refusal(self, experiment: Experiment, device: Device | None) -> str | None:
        """`key: why` for something that the framework cannot do; `device` is None if not known."""

    def variables(self, options: KernelOptions, processor: Processor) -> dict[str, str]:
        """Environment variables for a worker. They are read when the framework loads."""
