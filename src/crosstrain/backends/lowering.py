"""From a model's graph to the one that a backend runs."""

from dataclasses import replace
from typing import NamedTuple

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.base import Preferences
from crosstrain.backends.operations import Operations
from crosstrain.graph.builder import Builder
from crosstrain.graph.division import PART
from crosstrain.graph.graph import PENALTY, Graph, Node
from crosstrain.graph.lookups import guarded
from crosstrain.graph.rewrites import convolutions, pool_first, sequences, volumes
from crosstrain.graph.rewrites.autocast import autocast, widened
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.idioms import with_own_padding
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.graph.rewrites.modes import in_mixed_precision

LAYER, FIGURE = "layer/", "figure/"
"""Prefixes for the labels of each layer's output, and of the loss and each metric's sum."""
LOSS = f"{FIGURE}0"
_DESCRIPTIONS = sequences.DESCRIPTIONS | {volumes.by_slices: volumes.DESCRIPTION}


class Lowered(NamedTuple):
    graph: Graph
    """Every layer is an output, so that parity can observe it."""
    tuning: tuple[str, ...]


def lowered(
    spec: NetworkSpec, wants: Preferences, ops: Operations, beside: Graph | None = None
) -> Lowered:
    """With `beside`, take the parameters as that lowering of the same model holds them."""
    graph = spec.ordered if wants.pools_first else spec.with_biases
    notes = [pool_first.DESCRIPTION] * (wants.pools_first and spec.pools_first)
    layers = {LAYER + name: value for name, value in graph.layer_outputs.items()}
    graph = spec.division.with_parts(replace(graph, outputs=graph.outputs | layers))
    graph = guarded(in_exact_forms(graph, ops.has_kernel))
    if spec.is_tuned_on_cpu:
        graph = with_own_padding(graph)
    for rewrite in () if spec.division.mixing else wants.passes:
        if (changed := rewrite(graph)) is not graph:
            graph = changed
            notes.append(_DESCRIPTIONS[rewrite])
    examples = spec.shard_size(wants.shards)
    graph, methods = convolutions.as_products(graph, wants.convolutions, examples, spec.narrow)
    notes += (convolutions.DESCRIPTIONS[method] for method in methods)
    graph = in_layouts(graph, wants.layouts, beside.parameters if beside else None)
    if spec.narrow:
        graph = (autocast if spec.graph.imports else in_mixed_precision)(graph, spec.narrow)
    if spec.narrow and any(_is_slow(node, wants) for node in graph.nodes):
        graph = widened(graph, spec.narrow, lambda node: _is_slow(node, wants))
        notes.append("float32 for the layers whose 16-bit gradients are slower")
    notes += (note for op, note in ops.tuned_kernels.items() if any(graph.of_op(op)))
    split = [f"batch split in {wants.shards} parallel parts"] * (wants.shards > 1)
    return Lowered(graph, (*notes, *wants.notes, *split))


def _is_slow(node: Node, wants: Preferences) -> bool:
    is_grouped = node.op == "conv2d" and node.attributes["groups"] > 1
    return ("grouped" if is_grouped else node.op) in wants.slow_in_16_bits


def with_loss(graph: Graph, spec: NetworkSpec) -> Graph:
    """Add the loss and each metric's sum to the training graph's outputs."""
    builder = Builder()
    names = builder.copy(graph := graph.in_mode(training=True))
    outputs = {label: names[value] for label, value in graph.outputs.items()}
    builder.layer = "loss"
    parts = {k.removeprefix(PART): value for k, value in outputs.items() if k.startswith(PART)}
    loss, metrics = spec.objective.build_loss(builder, outputs | parts)
    if PENALTY in parts:
        loss = builder.add(loss, parts[PENALTY])
    return builder.finish(outputs | {f"{FIGURE}{n}": v for n, v in enumerate([loss, *metrics])})
