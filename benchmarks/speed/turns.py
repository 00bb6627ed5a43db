"""A contender's side of the rounds. Its loop trains as it would alone, and waits between turns."""

import json
import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

Request = dict[str, Any]
PRODUCT_SIDE = 1024
_WARMUP_S, _BATCHES = 0.15, 4


def noise(request: Request, channels_first: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A few batches, already resized and scaled, which crosstrain does while it is timed."""
    rng, count, shape = np.random.default_rng(0), _BATCHES * request["batch_size"], request["shape"]
    if request["is_text"]:
        return tuple(rng.integers(request["classes"], size=(2, count, *shape)))
    shape = (shape[-1], *shape[:-1]) if channels_first else shape
    return rng.random((count, *shape), np.float32), np.arange(count) % request["classes"]


class Turns:
    def __init__(self, request: Request) -> None:
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(request["socket"])
        self._lines, self._script = self._connection.makefile("rw", buffering=1), self._follow()
        self.inside_s = 0.0
        """A contender may count here the time that is its framework's, and not its loop's."""

    def step_ended(self, *_: Any, **__: Any) -> None:
        next(self._script)

    def _follow(self) -> Iterator[None]:
        """Each `yield` is one step. The first, which compiles, has ended before this begins."""
        seconds: list[float] = []
        while sum(seconds) < _WARMUP_S:
            start = time.perf_counter()
            yield
            seconds.append(time.perf_counter() - start)
        self._answer(float(np.median(seconds)))
        for line in self._lines:
            steps, lead_in = json.loads(line)
            yield from [None] * lead_in
            self.inside_s, start = 0.0, time.perf_counter()
            yield from [None] * steps
            self._answer(time.perf_counter() - start)
        os._exit(0)

    def _answer(self, seconds: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        figures = {"pid": os.getpid(), "seconds": seconds, "inside_s": self.inside_s}
        figures["memory_mb"] = peak / (2**20 if sys.platform == "darwin" else 2**10)
        print(json.dumps(figures), file=self._lines)
