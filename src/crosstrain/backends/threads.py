"""Threads that each take a part of the work. A framework's kernels let go of Python's lock."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import reduce
from operator import add
from typing import Any, TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")


class SharedSum:
    """Where the shards meet, for a batch norm. They are added in an order that never varies."""

    def __init__(self, shards: int, all_reduce: Callable[[list[Any]], list[Any]]) -> None:
        self._brought: list[list[Any]] = [[] for _ in range(shards)]
        self._sums: list[Any] = []
        self._all_reduce = all_reduce
        self._barrier = threading.Barrier(shards, self._add)

    def sum(self, shard: int, values: list[Any]) -> list[Any]:
        self._brought[shard] = values
        self._barrier.wait()
        return self._sums

    def leave(self) -> None:
        """Call this after an error, so that the others do not wait for ever."""
        self._barrier.abort()

    def _add(self) -> None:
        alike = zip(*self._brought, strict=True)
        self._sums = self._all_reduce([reduce(add, values) for values in alike])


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
