"""A step's kernels, recorded once for each size of batch and then launched in one call."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from crosstrain.backends.api import Value
from crosstrain.backends.program import Values


class CudaGraphs:
    """A network's graphs share one pool of memory, since only one runs at a time.

    Nothing else can use that pool. So if the card runs out, the graphs are given up for good.
    """

    def __init__(self) -> None:
        self._graphs: dict[object, _CudaGraph] = {}
        self._pool, self._fit = torch.cuda.graph_pool_handle(), True

    def run(
        self, key: object, launch: Callable[..., Value], given: list[Value], state: Values
    ) -> Value:
        def record() -> None:
            if self._fit and key not in self._graphs:
                self._graphs[key] = _CudaGraph(launch, given, state, self._pool)

        self.making_room(record)
        return self._graphs[key].replay(given) if self._fit else launch(*given)

    def making_room(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that can safely be called again."""
        try:
            return function(*arguments)
        except torch.OutOfMemoryError:
            if not self._fit:
                raise
        self._fit = False
        self._graphs.clear()
        gc.collect()
        torch.cuda.empty_cache()
        return function(*arguments)


class _CudaGraph:
    def __init__(
        self, launch: Callable[..., Value], given: list[Value], state: Values, pool: Any
    ) -> None:
        self._inputs, self._graph = [value.clone() for value in given], torch.cuda.CUDAGraph()
        # Libraries set themselves up in their first calls, which cannot be recorded. Those calls
        # are no steps of the run, so what they change is put back.
        kept, side = {name: value.cpu() for name, value in state.items()}, torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                for _ in range(2):
                    launch(*self._inputs)
        finally:
            torch.cuda.current_stream().wait_stream(side)
            for name, value in kept.items():
                state[name].copy_(value)
        # The input threads go on using the GPU meanwhile.
        with torch.cuda.graph(self._graph, pool, side, capture_error_mode="thread_local"):
            self._result = launch(*self._inputs)

    def replay(self, given: list[Value]) -> Value:
        for held, value in zip(self._inputs, given, strict=True):
            held.copy_(value)
        self._graph.replay()
        # Another graph may use that memory for its own work.
        return self._result.clone()
