"""Threads that each take a part of the work. Paddle's kernels let go of Python's lock."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import reduce
from typing import TypeVar

from paddle import _C_ops as ops

from crosstrain.backends.api import Value

Item = TypeVar("Item")
Done = TypeVar("Done")


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._others = ThreadPoolExecutor(max(1, size - 1), "part")

    def each(self, work: Callable[[Item], Done], items: Sequence[Item]) -> list[Done]:
        """All at once, so at most one item a thread. This thread takes the first."""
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


class SharedSum:
    """Sums over all shards of a batch, on all workers, in an order that never varies."""

    def __init__(self, shards: int, all_reduce: Callable[[list[Value]], list[Value]]) -> None:
        self._brought: list[list[Value]] = [[] for _ in range(shards)]
        self._sums: list[Value] = []
        self._all_reduce = all_reduce
        self._barrier = threading.Barrier(shards, self._add)

    def sum(self, shard: int, values: list[Value]) -> list[Value]:
        self._brought[shard] = values
        self._barrier.wait()
        return self._sums

    def leave(self) -> None:
        """After an error, so that the others do not wait for ever."""
        self._barrier.abort()

    def _add(self) -> None:
        alike = zip(*self._brought, strict=True)
        self._sums = self._all_reduce([reduce(ops.add, values) for values in alike])
