"""Where the threads meet, for a batch norm."""

import threading
from collections.abc import Callable
from functools import reduce

from paddle import _C_ops as ops

from crosstrain.backends.api import Value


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
