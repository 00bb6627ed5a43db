"""Run a graph on a framework's operations."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.kernels import resizing
from crosstrain.backends.operations import Operations, Shares
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import HIGH_LEVEL

Values = dict[str, Value]
_VIEWS = ("reshape", "identity")
_FRESH = (
    "conv2d",
    "convolve_planes",
    "linear",
    "matmul",
    "bias_add",
    "batch_norm",
    "batch_norm_training",
    "add",
)
"""Their gradients do not need what they give."""


class Program:
    """A pure function of the parameters and the inputs.

    It takes a batch in shards, a node at a time, so that they share all that depends on the
    parameters alone, and a batch norm can see them all.
    """

    def __init__(self, graph: Graph, ops: Operations) -> None:
        self.graph, self._ops = graph, ops
        self.remembered: dict[Node, Value] | None = None
        """If set, it keeps what depends on the parameters alone. Clear it when they change."""
        self._constants = {
            node.outputs[0]: getattr(ops, node.op)(**node.attributes)
            for node in graph.nodes
            if not node.inputs
        }
        varying, kept = graph.reached_from(graph.inputs), {*graph.outputs.values()}
        kept.update(graph.updates.values())
        last_reader = {value: node for node in graph.nodes for value in node.inputs}
        reusing = {node for node in graph.of_op(*ops.in_place) if _is_spare(graph, node, kept)}
        self._steps = [
            (
                node,
                self._operation(node, node in reusing and node.inputs[0] in varying),
                node.outputs[0] in varying,
                # An eager framework frees a value only once nothing holds it.
                [v for v in dict.fromkeys(node.inputs) if last_reader[v] is node and v not in kept],
            )
            for node in graph.nodes
            if node.inputs
        ]

    def __call__(
        self,
        parameters: Mapping[str, Value],
        shards: Sequence[Values],
        shares: Shares | None = None,
    ) -> tuple[list[Values], Values]:
        """Return each shard's outputs, and the moved statistics."""
        known = [{**parameters, **self._constants, **shard} for shard in shards]
        for node, operation, varies, spent in self._steps:
            if shares is not None and node.op == "batch_norm_training":
                results = self._normalize_together(node, known, shares)
            elif shares is not None and node.op in ("batch_sum", "batch_size"):
                results = [self._sum_together(node, operation, known, shares)] * len(known)
            elif varies:
                results = [operation(*[values[name] for name in node.inputs]) for values in known]
            else:
                results = [self._once(node, operation, known[0])] * len(known)
            for values, result in zip(known, results, strict=True):
                several = result if isinstance(result, list | tuple) else (result,)
                values.update(zip(node.outputs, several, strict=True))
                for name in spent:
                    del values[name]
        outputs = [{k: values[v] for k, v in self.graph.outputs.items()} for values in known]
        return outputs, {name: known[0][value] for name, value in self.graph.updates.items()}

    def _once(self, node: Node, operation: Callable[..., Value], known: Values) -> Value:
        if node.outputs[0] in known:  # The shards' threads have shared out this work.
            return known[node.outputs[0]]
        kept = {} if self.remembered is None else self.remembered
        if node not in kept:
            kept[node] = operation(*[known[name] for name in node.inputs])
        return kept[node]

    def _operation(self, node: Node, reuse: bool) -> Callable[..., Value]:
        if reuse:
            return partial(getattr(self._ops, node.op), **node.attributes, reuse=True)
        if node.op in HIGH_LEVEL:
            return self._kernel(node)
        if node.op != "scan":
            return partial(getattr(self._ops, node.op), **node.attributes)
        body, (first, count) = (
            Program(node.attributes["body"], self._ops),
            node.attributes["counts"],
        )

        def scan(*xs: Value) -> list[Value]:
            def step(state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
                given = (*state, *row, *xs[first + count :])
                (outputs,), _ = body({}, [{str(n): x for n, x in enumerate(given)}])
                made = list(outputs.values())
                return made[:first], made[first:]

            state, rows = list(xs[:first]), list(xs[first : first + count])
            state, outputs = self._ops.scan(step, state, rows, node.attributes["reverse"])
            return [*state, *outputs]

        return scan

    def _kernel(self, node: Node) -> Callable[..., Value]:
        """A high-level operation takes all its arguments by name, and its arrays as tensors."""
        ops, options = self._ops, dict(node.attributes)
        operands = options.pop("operands")
        for name, each in options.items():
            if isinstance(each, dict):
                options[name] = ops.constant(each["array"], np.shape(each["array"]), "float")
        if node.op == "interpolate":
            options["mode"] = resizing(node, self.graph, ops.spec.dtype)
        kernel = partial(getattr(ops, node.op), **options)
        return lambda *xs: kernel(**dict(zip(operands, xs, strict=True)))

    def _sum_together(
        self, node: Node, operation: Callable[[Value], Value], known: list[Values], shares: Shares
    ) -> Value:
        pairs = zip(known, shares.presence, strict=True)
        first, *others = (operation(values[node.inputs[0]]) * present for values, present in pairs)
        return shares.all_reduce([sum(others, first)])[0]

    def _normalize_together(self, node: Node, known: list[Values], shares: Shares) -> list[Value]:
        (x, *others), options = node.inputs, node.attributes
        weight, bias, *stored = (known[0][name] for name in others)
        shape, axis = self.graph.types[x].shape, options["axis"]
        count = shares.total * abs(math.prod(shape) // shape[axis])
        xs, shares = (
            [values[x] for values in known],
            Shares(shares.presence, count, shares.all_reduce),
        )
        ys, *seen = self._ops.normalize_shares(xs, weight, bias, shares, axis, options["epsilon"])
        moved = self._ops.moved(
            stored, seen, options["momentum"], count if options.get("unbiased") else None
        )
        return [(y, *moved) for y in ys]


def _is_spare(graph: Graph, node: Node, kept: Container[str]) -> bool:
    """Say whether nothing else needs the memory of the node's first input, not even a gradient."""
    x = node.inputs[0]
    while len(graph.consumers[x]) == 1 and x not in kept and (source := graph.producers.get(x)):
        if source.op not in _VIEWS:
            return source.op in _FRESH
        x = source.inputs[0]
    return False
