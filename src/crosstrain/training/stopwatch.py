"""Split a run's wall time into parts that add up."""

import time
from typing import Literal

from crosstrain.results.records import Timing

Phase = Literal["startup", "warmup", "training", "input_wait", "evaluation", "checkpoint"]


class Stopwatch:
    """Every moment since `started_at` goes to exactly one part: that of the next `lap`."""

    def __init__(self, started_at: float) -> None:
        self._start = self._last = time.perf_counter() - max(0.0, time.time() - started_at)
        self._parts = Timing().model_dump()

    def carry_over(self, earlier: Timing) -> None:
        for name, seconds in earlier:
            self._parts[name] += seconds

    def lap(self, part: Phase) -> float:
        now = time.perf_counter()
        seconds, self._last = now - self._last, now
        self._parts[f"{part}_s"] += seconds
        return seconds

    def read(self) -> Timing:
        return Timing(**self._parts | {"wall_s": self._parts["wall_s"] + self._last - self._start})
