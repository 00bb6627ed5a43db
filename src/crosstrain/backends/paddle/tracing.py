"""Paddle's own profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import paddle


@contextmanager
def trace(folder: Path) -> Iterator[None]:
    export = paddle.profiler.export_chrome_tracing(str(folder), "steps")
    with paddle.profiler.Profiler(on_trace_ready=export):
        yield
