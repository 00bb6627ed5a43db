"""Put a graph together a node at a time, or make one from another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph.graph import Graph, Input, Node, Parameter, Scope
from crosstrain.graph.operations import RESULTS, DType, Shape, Type, results_of
from crosstrain.graph.tags import Tag

Rule = Callable[["Builder", Node, Mapping[str, str]], str | tuple[str, ...] | None]
"""A function of a node and the values' new names, giving its outputs, or None to copy it."""


class Builder:
    """Each operation is a method, which takes the names of values and returns its result's."""

    def __init__(self) -> None:
        # New nodes get this layer, these tags and this scope.
        self.layer = ""
        self.tags: tuple[Tag, ...] = ()
        self.scope = Scope()
        self.types: dict[str, Type] = {}
        self.updates: dict[str, str] = {}
        self._inputs: dict[str, Input] = {}
        self._parameters: dict[str, Parameter] = {}
        self._nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in RESULTS:
            raise AttributeError(op)
        return partial(self.node, op)

    def shape(self, value: str) -> Shape:
        return self.types[value].shape

    def declare(self, source: Input | Parameter) -> str:
        if isinstance(source, Input):
            self._inputs[source.name] = source
        else:
            self._parameters[source.name] = source
        self.types[source.name] = Type(source.shape, getattr(source, "dtype", "float"))
        return source.name

    def node(self, op: str, *inputs: str, **attributes: Any) -> Any:
        """Add a node. Return a name, or a tuple of names for an operation with several results."""
        found = results_of(op, (self.types[name] for name in inputs), attributes)
        results = found if isinstance(found, list) else [found]
        names = tuple(f"%{len(self.types) + number}" for number in range(len(results)))
        self.types.update(zip(names, results, strict=True))
        self._nodes.append(Node(op, inputs, names, attributes, self.layer, self.tags, self.scope))
        return names if isinstance(found, list) else names[0]

    @property
    def last(self) -> Node | None:
        return self._nodes[-1] if self._nodes else None

    def tag_last(self, tag: Tag) -> None:
        self._nodes[-1] = replace(self._nodes[-1], tags=(*self._nodes[-1].tags, tag))

    def constant(self, value: Any, dtype: DType = "float") -> str:
        return self.node("constant", value=value, shape=np.shape(value), dtype=dtype)

    def shaped(self, x: str, *shape: int | None) -> str:
        """Reshape `x`, where None stands for the length that is left."""
        left = math.prod(self.shape(x)) // math.prod(length for length in shape if length)
        return self.reshape(x, shape=tuple(length or left for length in shape))

    def copy(
        self, graph: Graph, rule: Rule | None = None, given: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Add a graph's nodes, and return each value's new name. `given` stands in for inputs."""
        names, outer = dict(given or {}), self.scope
        sources: dict[str, Input | Parameter] = {**graph.inputs, **graph.parameters}
        names |= {name: self.declare(each) for name, each in sources.items() if name not in names}
        for node in graph.nodes:
            self.layer, self.tags, self.scope = node.layer, node.tags, node.scope
            made = rule and rule(self, node, names)
            made = made or self.node(node.op, *(names[x] for x in node.inputs), **node.attributes)
            names.update(zip(node.outputs, (made,) if isinstance(made, str) else made, strict=True))
        self.tags, self.scope = (), outer
        self.updates |= {name: names[value] for name, value in graph.updates.items()}
        return names

    def finish(self, outputs: dict[str, str]) -> Graph:
        graph = Graph(self._inputs, self._parameters, tuple(self._nodes), outputs, self.updates)
        return graph.computing(outputs)


def rewritten(
    graph: Graph, rule: Rule, output: Callable[[Builder, str], str] | None = None
) -> Graph:
    """A copy of the graph with `rule` applied to each node, and then `output` to each output."""
    builder = Builder()
    names = builder.copy(graph, rule)
    outputs = {label: names[value] for label, value in graph.outputs.items()}
    return builder.finish({k: output(builder, v) if output else v for k, v in outputs.items()})
