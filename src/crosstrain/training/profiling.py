"""`execution.profile`: the framework's own trace of a few steps, and cProfile for the loop."""

import cProfile
import pstats
from contextlib import ExitStack
from pathlib import Path

from crosstrain.backends.base import Backend
from crosstrain.files import remove

SKIPPED_STEPS, TRACED_STEPS = 3, 5


class Profiler:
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
