"""Where a run's time goes: its wall time in parts that add up, and traces on request."""

import cProfile
import pstats
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from crosstrain.backends.base import Backend
from crosstrain.files import remove
from crosstrain.results.records import Timing

Phase = Literal["startup", "warmup", "training", "input_wait", "evaluation", "checkpoint"]
SKIPPED_STEPS, TRACED_STEPS = 3, 5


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


class Profiler:
    """For `execution.profile`, the framework traces a few steps, and cProfile the loop."""

    def __init__(self, backend: Backend, folder: Path, steps: range) -> None:
        self._backend, self._folder = backend, folder
        # Past the warm-up, where the run is long enough.
        self._traced = steps[: SKIPPED_STEPS + TRACED_STEPS][-TRACED_STEPS:]
        self._python = cProfile.Profile()
        self._trace = ExitStack()

    def __enter__(self) -> None:
        remove(self._folder)
        self._folder.mkdir(parents=True)
        self._python.enable()

    def before_step(self, step: int) -> None:
        if step == self._traced.start:
            trace = self._backend.trace(self._folder, step)
            self._begin_step = self._trace.enter_context(trace)
        elif step in self._traced:
            self._begin_step(step)
        elif step == self._traced.stop:
            self._trace.close()

    def __exit__(self, *_: object) -> None:
        self._trace.close()
        self._python.disable()
        self._python.dump_stats(self._folder / "loop.pstats")
        with (self._folder / "loop.txt").open("w") as file:
            pstats.Stats(self._python, stream=file).sort_stats("cumulative").print_stats(40)
