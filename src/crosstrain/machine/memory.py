"""How much memory a job may still take, on the host and on a GPU."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from crosstrain.machine.gpus import Gpu

CGROUPS = Path("/sys/fs/cgroup")


def free_memory_mb() -> float:
    """A scheduler or a container allows less than the machine has."""
    own = psutil.Process().memory_info().rss
    limits = [limit - own for limit in _limits()]
    return min([psutil.virtual_memory().available, *limits]) / 2**20


def _limits() -> Iterator[int]:
    with suppress(KeyError, ValueError):
        if megabytes := int(os.environ["SLURM_MEM_PER_NODE"]):
            yield megabytes * 2**20
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents) if controllers in ("", "memory") else ():
                file = "memory.limit_in_bytes" if controllers else "memory.max"
                with suppress(OSError, ValueError):
                    yield int((CGROUPS / controllers / folder / file).read_text())


def free_device_memory_mb(gpu: Gpu) -> float:
    """Measure what further processes could take. The driver does not say for a MIG slice."""
    if gpu.is_exclusive:
        return 0.0
    query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits", f"--id={gpu.uuid}"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return float(subprocess.check_output(["nvidia-smi", *query], timeout=120))
    return 0.0
