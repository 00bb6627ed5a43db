"""Give a job cores of its own, so that no other job on this machine disturbs its timing."""

import os
import tempfile
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import psutil

from crosstrain.locks import take_lock

_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def claims_folder() -> Path:
    return Path(tempfile.gettempdir()) / f"crosstrain-{os.getuid()}"


def usable_cores() -> tuple[int, ...]:
    """It is empty outside Linux, where a process cannot be pinned."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return tuple(sorted(cores, key=_physical_core))


def busy_seconds(cores: Container[int]) -> float:
    """Count the time that anything, a hypervisor too, has had these cores."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system + each.steal for each in times)


def claim_cores(count: int) -> list[int]:
    """Pin this process until it ends. Empty if too few cores are free, or outside Linux."""
    if not hasattr(os, "sched_setaffinity"):
        return []
    held: dict[int, int] = {}
    with suppress(OSError):
        # One at a time, or two jobs could each take half of what both need.
        turn = take_lock(claims_folder() / "turn", wait=True)
        try:
            for core in usable_cores():
                if len(held) < count and (lock := take_lock(claims_folder() / f"core{core}")):
                    held[core] = lock
        finally:
            if turn is not None:
                os.close(turn)
        if len(held) == count:
            os.sched_setaffinity(0, held)
            return list(held)
    for lock in held.values():
        os.close(lock)
    return []


def divide_cores(cores: tuple[int, ...], workers: int) -> list[tuple[int, ...]]:
    """Give each worker an equal run of the job's cores, or all of them if they are too few."""
    each = len(cores) // workers
    return [cores[rank * each : (rank + 1) * each] or cores for rank in range(workers)]


def _physical_core(core: int) -> tuple[int, int]:
    """Sort a core's hardware threads together, so that two jobs do not share one."""
    with suppress(OSError, ValueError):
        siblings = Path(_TOPOLOGY.format(core)).read_text()
        return int(siblings.replace("-", ",").split(",")[0]), core
    return core, core
