"""An eager framework's shards, each with a thread and a pass of its own.

The same threads then share out the work on the weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import add, or_
from typing import Any, NamedTuple

from crosstrain.backends.api import NetworkSpec, State, Value, share_of
from crosstrain.backends.base import Backend
from crosstrain.backends.operations import Operations
from crosstrain.backends.program import Values
from crosstrain.backends.threads import SharedSum, ThreadPool
from crosstrain.graph.graph import Graph, Node

Portion = dict[str, slice | None]
"""A thread's values of each flattened tensor, or None for all of them."""
_WORTH_CUTTING, _WORTH_SHARING = 2**16, 2**20


class Pass(NamedTuple):
    """What a forward and a backward pass give."""

    figures: Value
    gradients: Values
    outputs: list[Values]
    moved: Values


class ShardThreads(ThreadPool):
    def __init__(self, count: int, backend: Backend, ops: Operations, graph: Graph) -> None:
        super().__init__(count)
        self._backend, self._ops = backend, ops
        sizes = {name: graph.parameters[name].size for name in graph.trainable}
        self._portions = _share_out(sizes, count)

    def planes(self, graph: Graph, state: Values) -> Values:
        """Take each large kernel to the Fourier domain once, for all shards."""
        nodes = [node for node in graph.of_op("kernel_planes") if node.inputs[0] in state]
        nodes = [n for n in nodes if math.prod(graph.types[n.outputs[0]].shape) > _WORTH_SHARING]

        def transform(own: list[Node]) -> Values:
            planes = self._ops.kernel_planes
            return {n.outputs[0]: planes(state[n.inputs[0]], **n.attributes) for n in own}

        portions = [nodes[index :: self.size] for index in range(min(self.size, len(nodes)))]
        return reduce(or_, self.each(transform, portions), {})

    def summed(self, forward_and_back: Callable[[slice, Callable[..., Any]], Pass]) -> Pass:
        """The function takes its shard's place, and a way to sum over all shards and workers."""
        shared = SharedSum(self.size, self._backend.all_reduce_many)

        def one(shard: int) -> Pass:
            try:
                return forward_and_back(slice(shard, shard + 1), partial(shared.sum, shard))
            except BaseException:
                shared.leave()
                raise

        figures, gradients, outputs, moved = zip(*self.each(one, range(self.size)), strict=True)

        def add_up(portion: Portion) -> None:
            sums, *others = (self._views(each, portion) for each in gradients)
            for other in others:
                for name, total in sums.items():
                    self._ops.accumulate(total, other[name])

        self.each(add_up, self._portions)
        return Pass(reduce(add, figures), gradients[0], reduce(add, outputs), moved[0])

    def update(
        self, spec: NetworkSpec, state: Values, gradients: Values, numbers: Sequence[Value]
    ) -> None:
        def update(portion: Portion) -> None:
            views = self._views(state, portion), self._views(gradients, portion)
            self._backend.update(spec, *views, numbers)

        self.each(update, self._portions)

    def _views(self, tensors: Values, portion: Portion) -> Values:
        own = ((name, x, State.tensor_of(name)) for name, x in tensors.items())
        return {
            name: self._backend.view(x, run) if (run := portion[tensor]) else x
            for name, x, tensor in own
            if tensor in portion
        }


def _share_out(sizes: Mapping[str, int], count: int) -> list[Portion]:
    """Each thread takes a run of every large tensor, and its share of the others whole."""
    if sum(sizes.values()) < 2 * _WORTH_CUTTING:
        return [dict.fromkeys(sizes)]
    least = max(_WORTH_CUTTING, sum(sizes.values()) // (4 * count))
    portions: list[Portion] = [{} for _ in range(count)]
    loads = [0] * count
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if sizes[name] > least:
            for index, portion in enumerate(portions):
                portion[name] = share_of(sizes[name], index, count)
        else:
            index = loads.index(min(loads))
            portions[index][name] = None
            loads[index] += sizes[name]
    return portions
