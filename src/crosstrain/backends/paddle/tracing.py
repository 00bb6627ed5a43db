"""Paddle's own profiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import paddle


@contextmanager
def trace(folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call as each further step begins."""
    export = paddle.profiler.export_chrome_tracing(str(folder), "steps")
    with paddle.profiler.Profiler(on_trace_ready=export) as profiler:
        yield lambda _: profiler.step()
