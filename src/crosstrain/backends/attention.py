"""Say how a model's attention is computed, for the report."""

from crosstrain.backends.operations import Operations
from crosstrain.graph.graph import Graph

PLAIN = "separate products and a softmax"
WITH_DROPOUT = f"{PLAIN}, since a fused kernel would draw its own dropout"


def attention_kernels(graph: Graph, ops: Operations) -> tuple[str, ...]:
    graph, found = graph.in_mode(training=True), []
    for node in graph.of_op("attention"):
        shapes = (graph.types[name].shape for name in node.inputs)
        fused = ops.fused_attention(*shapes, causal=node.attributes.get("causal", False))
        found.append(f"fused, in {fused}" if fused else f"{PLAIN}, for want of a fused kernel")
    # Other attention is a softmax over the keys of each head, which then weighs their values.
    shares = {
        n.outputs[0] for n in graph.of_op("softmax") if len(graph.types[n.inputs[0]].shape) > 2
    }
    # Keras masks the shares once more.
    shares |= {n.outputs[0] for n in graph.of_op("where") if n.inputs[1] in shares}
    dropped = {node.outputs[0] for node in graph.of_op("dropout") if node.inputs[0] in shares}
    for node in graph.of_op("matmul"):
        if node.inputs[0] in dropped:
            found.append(WITH_DROPOUT)
        elif node.inputs[0] in shares:
            found.append(f"{PLAIN}, as the model writes it")
    return tuple(dict.fromkeys(found))
