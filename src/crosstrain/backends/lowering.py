"""From a model's graph to the one that a backend runs."""

from dataclasses import replace
from typing import cast

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.base import Preferences
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import OUTPUTS, Graph
from crosstrain.graph.operations import DType
from crosstrain.graph.rewrites import convolutions, pool_first, sequences
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.graph.rewrites.modes import in_mixed_precision

LAYER, FIGURE = "layer/", "figure/"
"""They start the labels of each layer's output, and of the loss and each metric's sum."""
LOSS = f"{FIGURE}0"


def lowered(spec: NetworkSpec, wants: Preferences) -> tuple[Graph, tuple[str, ...]]:
    """Also says what `tuned` did. Every layer is an output, so that parity can observe it."""
    graph = spec.ordered
    notes = [pool_first.DESCRIPTION] if graph is not spec.graph else []
    layers = {LAYER + name: value for name, value in graph.layer_outputs.items()}
    graph = replace(graph, outputs=graph.outputs | layers)
    examples = spec.shard_size(wants.shards)
    graph, methods = convolutions.as_products(graph, wants.convolutions, examples)
    notes += (convolutions.DESCRIPTIONS[method] for method in methods)
    for rewrite in wants.passes:
        if (changed := rewrite(graph)) is not graph:
            graph = changed
            notes.append(sequences.DESCRIPTIONS[rewrite])
    graph = in_layouts(graph, wants.layouts)
    if spec.is_mixed:
        graph = in_mixed_precision(graph, cast(DType, spec.precision.removeprefix("mixed_")))
    if wants.shards > 1:
        notes.append(f"batch split in {wants.shards} parallel parts")
    return graph, (*notes, *wants.notes)


def with_loss(graph: Graph, spec: NetworkSpec) -> Graph:
    """Its further outputs are the loss and each metric's sum."""
    builder = Builder()
    names = builder.copy(graph := graph.in_mode(training=True))
    outputs = {label: names[value] for label, value in graph.outputs.items()}
    builder.layer = "loss"
    loss, metrics = spec.objective.build_loss(builder, outputs[OUTPUTS])
    return builder.finish(outputs | {f"{FIGURE}{n}": v for n, v in enumerate([loss, *metrics])})
