"""Rewrites for the layers of a transformer."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import ELEMENTWISE

Pass = Callable[[Graph], Graph]
"""A rewrite, which returns the graph itself if it finds nothing to change."""
_BY_TOKEN = ELEMENTWISE | {"linear", "layer_norm"}


def joined_slices(graph: Graph) -> Graph:
    """Slices that share out an axis become one split.

    Each slice's gradient would be padded to the whole tensor, and a split's are only joined.
    """
    bounds: dict[tuple[str, int], set[tuple[int, int]]] = defaultdict(set)
    for node in graph.of_op("slice"):
        if node.attributes.get("step", 1) == 1:
            bounds[_cut(node)].add((node.attributes["start"], node.attributes["stop"]))
    lengths = {}
    for (x, axis), found in bounds.items():
        starts, stops = zip(*sorted(found), strict=True)
        if len(found) > 1 and (*starts, graph.types[x].shape[axis]) == (0, *stops):
            lengths[x, axis] = tuple(stop - start for start, stop in sorted(found))

    @cache
    def pieces(builder: Builder, x: str, axis: int, own: tuple[int, ...]) -> dict[int, str]:
        starts = accumulate(own, initial=0)
        return dict(zip(starts, builder.split(x, axis=axis, lengths=own), strict=False))

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node.op != "slice" or node.attributes.get("step", 1) > 1 or _cut(node) not in lengths:
            return None
        x, axis = _cut(node)
        return pieces(builder, names[x], axis, lengths[x, axis])[node.attributes["start"]]

    return rewritten(graph, rule) if lengths else graph


def _cut(node: Node) -> tuple[str, int]:
    return node.inputs[0], node.attributes["axis"]


def tokens_read(graph: Graph) -> Graph:
    """A slice of the tokens moves ahead of the layers that take each token alone.

    A classifier that reads one token then spares the others most of its last block.
    """

    def spared_by(cut: Node) -> set[Node]:
        spared, rows = {cut}, graph.types[cut.inputs[0]].shape[:-1]
        for node in reversed(graph.nodes):
            own, shape = graph.consumers[node.outputs[0]], graph.types[node.outputs[0]].shape
            if node.op in _BY_TOKEN and shape[:-1] == rows and own and spared.issuperset(own):
                spared.add(node)
        return spared if any(node.op == "linear" for node in spared) else set()

    cuts = {
        node: spared
        for node in graph.of_op("slice")
        if node.attributes["axis"] == 1
        and len(graph.types[node.inputs[0]].shape) == 3
        and (spared := spared_by(node))
    }

    def rule(builder: Builder, cut: Node, names: Mapping[str, str]) -> str | None:
        @cache
        def narrowed(value: str) -> str:
            shape = graph.types[value].shape
            if (node := graph.producers.get(value)) in cuts[cut]:
                count = len(node.inputs) if node.op in ELEMENTWISE else 1
                whole = (names[each] for each in node.inputs[count:])
                inputs = *map(narrowed, node.inputs[:count]), *whole
                builder.tags = node.tags
                return builder.node(node.op, *inputs, **node.attributes)
            if len(shape) < 2 or shape[-2] == 1:  # It is the same for every token.
                return names[value]
            return builder.slice(names[value], **cut.attributes | {"axis": len(shape) - 2})

        return narrowed(cut.inputs[0]) if cut in cuts else None

    return rewritten(graph, rule) if cuts else graph


def flat_linear(graph: Graph) -> Graph:
    """A weight's gradient is then one product, and not a sum of one for each example."""
    stacked = {node for node in graph.of_op("linear") if len(graph.types[node.inputs[0]].shape) > 2}

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node not in stacked:
            return None
        x, *parameters = (names[value] for value in node.inputs)
        rows = builder.shaped(x, None, builder.shape(x)[-1])
        y = builder.linear(rows, *parameters, **node.attributes)
        return builder.reshape(y, shape=graph.types[node.outputs[0]].shape)

    return rewritten(graph, rule) if stacked else graph


DESCRIPTIONS: dict[Pass, str] = {
    joined_slices: "slices of one tensor joined into a split",
    tokens_read: "the last layers computed only for the tokens that are read",
    flat_linear: "linear layers over all tokens as one product",
}
