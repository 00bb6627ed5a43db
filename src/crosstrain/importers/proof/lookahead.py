"""Find out whether a language model sees the tokens that it is to predict."""

import numpy as np

from crosstrain.graph.graph import INPUTS, Fields
from crosstrain.importers.proof.comparison import TOLERANCE, Proof, error_of
from crosstrain.importers.tracing import Trace
from crosstrain.models.weights import Tensors

_FEWEST_CUTS, _MOST_CUTS = 4, 64


def sees_ahead(proof: Proof, trace: Trace, tensors: Tensors, fields: Fields) -> bool:
    """Say whether a change to a sequence's end changes an earlier output, wherever it is cut."""
    length = len(example := fields[INPUTS][0])
    if trace.graph.out_shape[:1] != (length,) or length < 2:
        return False
    at_once = trace.affordable(backward=False) - 1
    count = min(max(at_once, _FEWEST_CUTS), _MOST_CUTS)
    # One cut would miss a model that looks ahead only within blocks, if it lay on their edge.
    cuts = np.unique(np.linspace(1, length - 1, count, dtype=int))
    for some in np.array_split(cuts, -(-len(cuts) // at_once)):
        rows = np.stack([example] * (len(some) + 1))
        for row, cut in zip(rows[1:], some, strict=True):
            row[cut:] = example[cut:] == 0
        others = {name: x.repeat(len(rows), 0) for name, x in fields.items()}
        same, *changed = proof.outputs(trace, tensors, others | {INPUTS: rows})
        pairs = zip(changed, some, strict=True)
        if any(TOLERANCE < error_of(y[:cut], same[:cut], 0) < np.inf for y, cut in pairs):
            return True
    return False
