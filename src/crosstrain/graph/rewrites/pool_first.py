"""Move each max-pool ahead of the ReLU and the bias before it.

Both keep the order of a window's values, so the same element wins, and they then run on a fraction
of the data.
"""

from collections.abc import Mapping

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node

DESCRIPTION = "max-pools moved ahead of bias and ReLU"


def pool_first(graph: Graph) -> Graph:
    """Return the graph itself if there is nothing to move."""
    producers = {x: node for x, node in graph.producers.items() if len(graph.consumers[x]) == 1}
    moved = []

    def rule(builder: Builder, pool: Node, names: Mapping[str, str]) -> str | None:
        if pool.op != "max_pool" or max(pool.attributes["strides"]) == 1:
            return None
        source, delayed = pool.inputs[0], list[tuple[str, str, list[str], dict[str, int]]]()
        while (before := producers.get(source)) and before.op in ("relu", "relu6"):
            delayed.append((before.layer, before.op, [], {}))
            source = before.inputs[0]
        x = names[source]
        if before and before.op == "conv2d" and len(before.inputs) == 3:
            *factors, bias = (names[value] for value in before.inputs)
            builder.layer, axis = before.layer, before.attributes["layout"].index("C")
            builder.tags = before.tags
            x = builder.conv2d(*factors, **before.attributes)
            delayed.append((before.layer, "bias_add", [bias], {"axis": axis}))
        builder.layer, builder.tags = pool.layer, pool.tags
        x = builder.max_pool(x, **pool.attributes)
        for builder.layer, op, others, attributes in reversed(delayed):
            x = builder.node(op, x, *others, **attributes)
        moved.extend(delayed)
        return x

    result = rewritten(graph, rule)
    return result if moved else graph
