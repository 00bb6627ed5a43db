"""Threads that each take a part of the work. A framework's kernels let go of Python's lock."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._others = ThreadPoolExecutor(max(1, size - 1), "part")

    def each(self, work: Callable[[Item], Done], items: Sequence[Item]) -> list[Done]:
        """Run all items at once, so pass at most one a thread. The caller takes the first."""
        others = [self._others.submit(work, item) for item in items[1:]]
        try:
            first = [work(item) for item in items[:1]]
        except threading.BrokenBarrierError:
            # Another shard left a shared sum, and its error is the one to tell.
            for other in others:
                if not isinstance(other.exception(), threading.BrokenBarrierError):
                    other.result()
            raise
        finally:
            wait(others)
        return first + [other.result() for other in others]
