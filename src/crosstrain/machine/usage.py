"""What a run takes from the machine, and what others take from the run."""

import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from crosstrain.backends.base import Backend
from crosstrain.machine.cores import busy_seconds, usable_cores
from crosstrain.results.records import Usage, WorkerPlacement

POWERCAP = Path("/sys/class/powercap")
DISTURBED_SHARE = 0.1
# The kernel counts processor time in ticks of 10 ms, so a shorter run cannot be judged.
SHORTEST_JUDGED_S = 0.5


class EnergyMeter:
    """Counts the joules of the processor packages and the run's GPU, where they can be read."""

    def __init__(self, on_gpu: bool, powercap: Path = POWERCAP) -> None:
        self._last: dict[Path, int] = {}
        self._joules = 0.0
        for zone in powercap.glob("intel-rapl:*"):
            with suppress(OSError, ValueError):
                if (zone / "name").read_text().startswith("package"):
                    self._last[zone] = int((zone / "energy_uj").read_text())
        self._on_gpu = on_gpu
        self._gpu_start = _gpu_joules() if on_gpu else None

    def sample(self) -> None:
        """Call this every minute or so, since the counters wrap around."""
        for zone, last in self._last.items():
            self._last[zone] = now = int((zone / "energy_uj").read_text())
            wrap = int((zone / "max_energy_range_uj").read_text()) if now < last else 0
            self._joules += (now - last + wrap) / 1e6

    def read(self) -> float | None:
        """Return the joules of the processors and any GPU, or None if either is unknown."""
        self.sample()
        gpu = self.read_gpu() if self._on_gpu else 0.0
        return self._joules + gpu if self._joules and gpu is not None else None

    def read_gpu(self) -> float | None:
        if self._gpu_start is None or (now := _gpu_joules()) is None:
            return None
        return now - self._gpu_start or None


def _gpu_joules() -> float | None:
    try:
        import pynvml
    except ImportError:
        return None
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    try:
        pynvml.nvmlInit()
        if device.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(device))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(device)
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000
    except pynvml.NVMLError:
        return None


class UsageMeter:
    def __init__(self, backend: Backend, placement: WorkerPlacement, earlier: Usage) -> None:
        self._backend = backend
        self._workers = backend.process_group.world_size
        self._earlier = earlier
        self._threads = placement.threads
        self._energy = EnergyMeter(placement.device == "gpu")
        self._cores = usable_cores()
        self._start = self._sampled = time.perf_counter()
        self._others_at_start = self._others_seconds()

    def tick(self) -> None:
        if (now := time.perf_counter()) - self._sampled > 10:
            self._sampled = now
            self._energy.sample()

    def read(self) -> Usage:
        """Every worker must call this at the same point."""
        own = [
            peak_memory_mb(),
            (self._backend.peak_device_memory() or 0) / 2**20,
            # Workers on one host would each count its processors, so only a lone one reports.
            (self._energy.read() or 0) if self._workers == 1 else 0,
            (self._energy.read_gpu() or 0) if self._workers == 1 else 0,
            self._foreign_share() / self._workers,
        ]
        memory, device, energy, gpu_energy, foreign = self._backend.total(np.array(own)).tolist()
        earlier = self._earlier
        return Usage(
            peak_memory_mb=max(memory, earlier.peak_memory_mb or 0),
            peak_device_memory_mb=max(device, earlier.peak_device_memory_mb or 0) or None,
            energy_j=energy + (earlier.energy_j or 0) or None,
            gpu_energy_j=gpu_energy + (earlier.gpu_energy_j or 0) or None,
            foreign_cpu_share=None if np.isnan(foreign) else foreign,
        )

    def _foreign_share(self) -> float:
        seconds = time.perf_counter() - self._start
        if not self._cores or seconds < SHORTEST_JUDGED_S:
            return float("nan")
        spare = max(0, len(self._cores) - self._threads) * seconds
        taken = self._others_seconds() - self._others_at_start - spare
        return min(1.0, max(0.0, taken / (self._threads * seconds)))

    def _others_seconds(self) -> float:
        return busy_seconds(self._cores) - own_seconds()


def peak_memory_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def own_seconds() -> float:
    """Child processes count, since a framework's compiler runs in those."""
    own = psutil.Process()
    seconds = time.process_time() + sum(own.cpu_times()[2:4])
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
