"""Make one piece of a model's graph from an import's two traces."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph, Node
from crosstrain.graph.operations import NORMS, order_of
from crosstrain.graph.rewrites.modes import for_evaluation, on_stored_statistics
from crosstrain.models.layer import LayerBuilder, as_float32

_SHAPING = ("identity", "reshape")
# Some kernels take these as float32, so parity needs all frameworks to have them so.
_FLOAT32_ATTRIBUTES = {"leaky_relu": "slope", **dict.fromkeys((*NORMS, "group_norm"), "epsilon")}


def last_operation(graph: Graph) -> Node | None:
    """Find what makes the output, apart from its shape."""
    value = graph.outputs[OUTPUTS]
    while (node := graph.producers.get(value)) and node.op in _SHAPING:
        value = node.inputs[0]
    return node


def without_softmax(graph: Graph) -> Graph:
    """Drop a last softmax or log-softmax, since the loss takes logits."""
    last = last_operation(graph)
    if last is None or last.op not in ("softmax", "log_softmax"):
        return graph
    plain = rewritten(graph, lambda _, node, names: names[node.inputs[0]] if node is last else None)
    return without_softmax(plain)


def frozen(graph: Graph, tensors: Collection[str]) -> Graph:
    """As in any other layer, a frozen batch norm uses its stored statistics."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...] | None:
        if node.op != "batch_norm_training" or not set(tensors) & {node.inputs[1], node.inputs[3]}:
            return None
        return on_stored_statistics(builder, node, names)

    graph = rewritten(graph.with_frozen(tensors), rule)
    return replace(graph, updates={n: value for n, value in graph.updates.items() if n != value})


def attach(builder: Builder, x: str, training: Graph | None, evaluation: Graph) -> str:
    """Add the import to a model. Without a graph for training, it always runs as in evaluation."""
    name = builder.layer

    def add(graph: Graph) -> str:
        return builder.copy(graph, _rounded, {INPUTS: x})[graph.outputs[OUTPUTS]]

    if training is None:
        ends = [add(evaluation)]
    elif for_evaluation(training).structure == replace(evaluation, updates={}).structure:
        ends = [add(training)]
    else:
        # A tensor that only evaluation reads cannot be trained.
        unread = evaluation.with_frozen(evaluation.parameters).parameters
        parameters = {name: training.parameters.get(name, each) for name, each in unread.items()}
        ends = [add(training), add(replace(evaluation, parameters=parameters))]
    builder.layer = name
    return builder.node("by_mode" if len(ends) > 1 else "identity", *ends)


def _rounded(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...] | None:
    if not (key := _FLOAT32_ATTRIBUTES.get(node.op)):
        return None
    attributes = node.attributes | {key: as_float32(node.attributes[key])}
    return builder.node(node.op, *(names[value] for value in node.inputs), **attributes)


def in_layout(builder: LayerBuilder, x: str, old: str, new: str) -> str:
    is_image = len(builder.shape(x)) == len(old)
    return builder.transpose(x, order=order_of(old, new)) if is_image and old != new else x
