"""Give a layer one form however it was written, so that the other rewrites find it."""

from collections.abc import Mapping

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import spatial_axes

_TAKING_A_BIAS = ("conv2d", "conv3d", "linear")


def with_biases(graph: Graph) -> Graph:
    """A vector of parameters that is added along an axis becomes a bias, inside its product."""
    found = {node: parts for node in graph.nodes if (parts := _bias_of(graph, node))}

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node not in found:
            return None
        x, bias, axis = found[node]
        if (product := graph.producers.get(x)) and _takes_bias(graph, product, node, axis):
            inputs = (names[value] for value in (*product.inputs, bias))
            return builder.node(product.op, *inputs, **product.attributes)
        return builder.bias_add(names[x], names[bias], axis=axis)

    return rewritten(graph, rule) if found else graph


def _bias_of(graph: Graph, node: Node) -> tuple[str, str, int] | None:
    if node.op == "bias_add":
        return node.inputs[0], node.inputs[1], node.attributes["axis"]
    if node.op != "add" or node.tags:
        return None
    (x, bias), whole = node.inputs, graph.types[node.outputs[0]]
    shape = graph.types[bias].shape
    while (producer := graph.producers.get(bias)) and producer.op == "reshape":
        bias = producer.inputs[0]
    if bias not in graph.parameters or graph.types[x] != whole or len(whole.shape) < 2:
        return None
    axes = [axis for axis, n in enumerate(shape, len(whole.shape) - len(shape)) if n != 1]
    return (x, bias, axes[0]) if len(axes) == len(graph.types[bias].shape) == 1 else None


def _takes_bias(graph: Graph, product: Node, addition: Node, axis: int) -> bool:
    if product.op not in _TAKING_A_BIAS or len(product.inputs) > 2:
        return False
    layout, y = product.attributes.get("layout"), product.outputs[0]
    channels = layout.index("C") if layout else len(graph.types[y].shape) - 1
    is_alike = (product.layer, product.tags) == (addition.layer, addition.tags)
    is_alone = len(graph.consumers[y]) == 1 and y not in graph.outputs.values()
    return axis == channels and is_alike and is_alone


def with_own_padding(graph: Graph) -> Graph:
    """Zeros that are added round a map become its convolution's padding, which needs no copy."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        pad = graph.producers.get(node.inputs[0]) if node.op == "conv2d" else None
        if not pad or pad.op != "pad" or pad.attributes.get("value"):
            return None
        widths, axes = pad.attributes["widths"], spatial_axes(node.attributes["layout"])
        added = [width for axis in axes for width in widths[axis]]
        if sum(added) != sum(map(sum, widths)):
            return None
        pads = tuple(map(sum, zip(added, node.attributes["pads"], strict=True)))
        inputs = (names[value] for value in (pad.inputs[0], *node.inputs[1:]))
        return builder.conv2d(*inputs, **node.attributes | {"pads": pads})

    return rewritten(graph, rule) if any(graph.of_op("pad")) else graph
