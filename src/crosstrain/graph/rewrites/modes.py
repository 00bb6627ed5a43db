"""A graph for evaluation, in mixed precision, or cut in two where its frozen start ends."""

from collections.abc import Mapping
from dataclasses import replace

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph, Input, Node
from crosstrain.graph.operations import NORMS, DType
from crosstrain.graph.rewrites.autocast import caster


def for_evaluation(graph: Graph) -> Graph:
    """Leave out dropout, and put batch norms on their stored statistics."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...] | None:
        if node.op == "batch_norm_training":
            return on_stored_statistics(builder, node, names)
        return (names[node.inputs[0]],) if node.op == "dropout" else None

    return rewritten(replace(graph, updates={}).in_mode(training=False), rule)


def on_stored_statistics(builder: Builder, norm: Node, names: Mapping[str, str]) -> tuple[str, ...]:
    inputs = [names[value] for value in norm.inputs]
    options = {key: norm.attributes[key] for key in ("axis", "epsilon")}
    return builder.batch_norm(*inputs, **options), *inputs[3:]


def in_mixed_precision(graph: Graph, dtype: DType) -> Graph:
    """Run typed layers in 16 bits, but for inputs, outputs and the norms' parameters."""
    typed = caster(dtype)

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | tuple[str, ...]:
        inputs = [names[value] for value in node.inputs]
        count = 1 if node.op in NORMS else len(inputs)
        own = "float" if "float32" in node.tags else dtype
        inputs[:count] = (typed(builder, value, own) for value in inputs[:count])
        return builder.node(node.op, *inputs, **node.attributes)

    return rewritten(graph, rule, lambda builder, value: builder.cast(value, dtype="float"))


def split_frozen_prefix(graph: Graph) -> tuple[Graph, Graph]:
    """The leading layers that neither learn nor draw at random, and the rest."""
    last_use = {value: place for place, node in enumerate(graph.nodes) for value in node.inputs}
    last_use |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))
    ends = set(graph.layer_outputs.values())
    changing = {*graph.trainable, *graph.inputs} - {INPUTS}
    live, length, features = {INPUTS}, 0, INPUTS
    for place, node in enumerate(graph.nodes[:-1]):
        is_batchwise = node.op in ("batch_norm_training", "batch_sum", "batch_size")
        if is_batchwise or "mixes" in node.tags or not changing.isdisjoint(node.inputs):
            break
        live = {value for value in (*live, *node.outputs) if last_use.get(value, 0) > place}
        if len(live) == 1 and live <= ends:
            length, (features,) = place + 1, live
    prefix = replace(graph, nodes=graph.nodes[:length], updates={}).computing({OUTPUTS: features})
    builder = Builder()
    given = builder.declare(Input(INPUTS, *graph.types[features], "features"))
    masks = {name: each for name, each in graph.inputs.items() if name != INPUTS}
    rest = replace(graph, inputs=masks, nodes=graph.nodes[length:])
    names = builder.copy(rest, given={features: given})
    trained = builder.finish({label: names[value] for label, value in graph.outputs.items()})
    return prefix, replace(trained, imports=graph.imports)
