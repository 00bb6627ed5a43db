"""Give a job cores of its own, so that no other job on this machine disturbs its timing."""

import os
import socket
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
# The kernel gives its first namespace of processes this number, and a container has another.
_HOST_NAMESPACE = 0xEFFFFFFC
_PATIENCE_S = 2.0
_claims: list[socket.socket] = []


def usable_cores() -> tuple[int, ...]:
    """List the cores that this process may use. Empty outside Linux, where it cannot be pinned."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return tuple(sorted(cores, key=_physical_core))


def busy_seconds(cores: Container[int]) -> float:
    """Count the time that anything, a hypervisor too, has had these cores."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system + each.steal for each in times)


def claim_cores(count: int) -> list[int]:
    """Pin this process until it ends. Empty if too few cores are free, or none can be claimed."""
    if not claims_are_shared():
        return []
    # One at a time, or two jobs could each take half of what both need.
    deadline = time.monotonic() + _PATIENCE_S
    while not (turn := _claim("turn")) and time.monotonic() < deadline:
        time.sleep(0.01)
    held: dict[int, socket.socket] = {}
    for core in usable_cores():
        if len(held) < count and (claim := _claim(f"core{core}")):
            held[core] = claim
    if len(held) < count:
        for claim in held.values():
            claim.close()
        held = {}
    if turn:
        turn.close()
    if held:
        _claims.extend(held.values())
        os.sched_setaffinity(0, held)
    return list(held)


def free_to_borrow(cores: Sequence[int]) -> list[int]:
    """Select those that no job has claimed. With several sockets, memory would stay behind."""
    if Path("/sys/devices/system/node/node1").exists():
        return []
    claims = {core: claim for core in cores if (claim := _claim(f"core{core}"))}
    for claim in claims.values():
        claim.close()
    return list(claims)


def move_process(pid: int, cores: Sequence[int]) -> None:
    for thread in psutil.Process(pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def claims_are_shared() -> bool:
    """Pods on one node cannot see each other's claims, and would all take the first cores."""
    with suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino == _HOST_NAMESPACE
    return False


def _claim(name: str) -> socket.socket | None:
    """An abstract socket's name is one for all users, and is free again once its holder dies."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0crosstrain-{name}")
    except OSError:
        claim.close()
        return None
    return claim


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
