"""Stop at an example whose id is outside a model's table, before a framework is given it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from crosstrain.data.prepared import open_split
from crosstrain.data.sources.naming import SPLITS
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, OUTPUTS, PADDING, Graph
from crosstrain.graph.lookups import Lookups, Weights
from crosstrain.results.records import Manifest
from crosstrain.training.batches import Transform


def check_ids(
    graph: Graph,
    data: Path,
    manifest: Manifest,
    transform: Transform,
    weights: Weights | None = None,
    splits: Iterable[str] = SPLITS,
) -> None:
    """Check every example of a prepared dataset. A graph that looks nothing up reads none."""
    if not (lookups := Lookups(graph, weights)):
        return
    if vocabulary := manifest.vocabulary:
        tokens = np.arange(0 if vocabulary.padding is None else PADDING, vocabulary.size)
        if lookups.takes_every_token(tokens, manifest.shape):
            return
    for split in filter(manifest.count, splits):
        examples = open_split(data, split, manifest)
        lookups.check(
            examples.fields, partial(examples.rows, transform=transform), f"the {split} split"
        )


def followed_by(before: Graph, traced: Graph) -> Graph:
    """Join the layers ahead of an import and one of its traces, to check ids before its proof."""
    builder = Builder()
    names = builder.copy(replace(before, updates={}))
    given = {INPUTS if k == OUTPUTS else k: names[value] for k, value in before.outputs.items()}
    names = builder.copy(traced, given=given)
    return builder.finish({label: names[value] for label, value in traced.outputs.items()})
