"""Data and timing for the peers, by crosstrain's rules: the first steps are warm-up."""

import resource
import sys
import time
from typing import Any

import numpy as np

Request = dict[str, Any]


def noise(request: Request, channels_first: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Already resized and scaled, which crosstrain does while it is timed."""
    height, width, channels = request["shape"]
    shape = (channels, height, width) if channels_first else (height, width, channels)
    count = request["steps"] * request["batch_size"]
    images = np.random.default_rng(0).random((count, *shape), np.float32)
    return images, np.arange(count) % request["classes"]


class Clock:
    def __init__(self, request: Request) -> None:
        self._request, self._ends = request, []

    def step_ended(self, *_: Any, **__: Any) -> None:
        self._ends.append(time.perf_counter())

    def figures(self) -> dict[str, float]:
        steps = self._request["steps"]
        assert len(self._ends) == steps
        warm = min(3, max(1, steps // 4))
        samples = (steps - warm) * self._request["batch_size"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "samples_per_s": samples / (self._ends[-1] - self._ends[warm - 1]),
            "peak_memory_mb": peak / (2**20 if sys.platform == "darwin" else 2**10),
        }
