"""Put each Paddle form in a file through an import's checks, and write what came of it."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from crosstrain.graph.division import Division
from crosstrain.graph.graph import INPUTS
from crosstrain.importers import modules
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.proof.checks import ImportChecks
from crosstrain.importers.proof.comparison import Proof, describe_failure
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.importers.proof.rehearsal import Batching
from crosstrain.importers.tracing import trace
from crosstrain.models.model import KINDS
from crosstrain.objectives.regression import Regression

file, output, *chosen = sys.argv[1:]
backend, spec = start_in_float64("paddle", Regression(4), 1)
BATCHING = Batching(batch_size=5, micro_batches=1, scoring_batch_size=3)
MANIFEST = SimpleNamespace(count=lambda split: 7 if split == "train" else 3, objective="regression")


def checked(name, shape):
    def examples(count, start=0):
        """Later batches are rounded, so that they meet ties and kinks."""
        x = np.random.default_rng(start).standard_normal((count, *shape))
        return {INPUTS: np.round(x * 2) / 2 if start > 8 and "smooth" not in name else x}

    layer, input_spec = KINDS["paddle"](call=f"{file}:model", args={"name": name}), InputSpec(shape)
    factory = OriginalFactory.tried_out(ModelSource.fetched(layer, input_spec, name, None), 4, 0)
    tensors = factory.fresh(0).tensors()
    traces, refusals = trace(factory, 0, "net", tensors, lambda _: None)
    proof = Proof(backend, spec, "net", input_spec, to_input=True)
    start = {own: each.value for own, each in tensors.items()}
    checks = ImportChecks(factory, proof, examples, traces, 0, start, nullcontext)
    found = checks.comparisons(refusals, [BATCHING], MANIFEST)
    if failed := [each for each in found if not each.ok]:
        return {"problem": describe_failure(failed[0], f"at step {failed[0].step}")}
    assert any("gradient" in each.quantity for each in found)
    graph = traces[0].without_modules
    return {
        "operations": sorted({node.op for node in graph.nodes}),
        "updates": sorted(graph.updates),
        "mixes": bool(Division(graph).mixing),
    }


results = {}
for name, (shape, _) in modules.named(f"{file}:FORMS").items():
    if name in chosen or not chosen:
        try:
            results[name] = checked(name, shape)
        except Exception as error:
            results[name] = {"problem": f"{type(error).__name__}: {error}"}
Path(output).write_text(json.dumps(results))
