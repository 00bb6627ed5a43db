"""From a model's graph to the one that a backend runs."""

from dataclasses import replace
from typing import NamedTuple, cast

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.base import Preferences
from crosstrain.backends.operations import Operations
from crosstrain.graph.builder import Builder
from crosstrain.graph.division import PART
from crosstrain.graph.graph import PENALTY, Graph
from crosstrain.graph.lookups import guarded
from crosstrain.graph.operations import DType
from crosstrain.graph.rewrites import convolutions, pool_first, sequences
from crosstrain.graph.rewrites.autocast import autocast
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.graph.rewrites.modes import in_mixed_precision

LAYER, FIGURE = "layer/", "figure/"
"""Prefixes for the labels of each layer's output, and of the loss and each metric's sum."""
LOSS = f"{FIGURE}0"


class Lowered(NamedTuple):
    graph: Graph
    """Every layer is an output, so that parity can observe it."""
    methods: list[convolutions.Method]
    tuning: tuple[str, ...]


def lowered(spec: NetworkSpec, wants: Preferences, ops: Operations) -> Lowered:
    graph = spec.ordered
    layers = {LAYER + name: value for name, value in graph.layer_outputs.items()}
    graph = spec.division.with_parts(replace(graph, outputs=graph.outputs | layers))
    graph = guarded(in_exact_forms(graph, ops.has_kernel))
    examples = spec.shard_size(wants.shards)
    graph, methods = convolutions.as_products(graph, wants.convolutions, examples)
    notes = [convolutions.DESCRIPTIONS[method] for method in methods]
    for rewrite in () if spec.division.mixing else wants.passes:
        if (changed := rewrite(graph)) is not graph:
            graph = changed
            notes.append(sequences.DESCRIPTIONS[rewrite])
    graph = in_layouts(graph, wants.layouts)
    if spec.is_mixed:
        mixed = autocast if spec.graph.imports else in_mixed_precision
        graph = mixed(graph, cast(DType, spec.precision.removeprefix("mixed_")))
    notes += (note for op, note in ops.tuned_kernels.items() if any(graph.of_op(op)))
    return Lowered(graph, methods, tuning_of(spec, wants.shards, *notes, *wants.notes))


def tuning_of(spec: NetworkSpec, shards: int, *others: str) -> tuple[str, ...]:
    """Add the two notes that a fast path has in common with the shared one."""
    moved = [pool_first.DESCRIPTION] if spec.ordered is not spec.graph else []
    split = [f"batch split in {shards} parallel parts"] if shards > 1 else []
    return (*moved, *others, *split)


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
