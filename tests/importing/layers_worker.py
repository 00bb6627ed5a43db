"""Import each Keras model in a file, and take it through purity, the proof and some steps."""

import json
import sys
import traceback
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.graph.division import Division
from crosstrain.graph.graph import INPUTS
from crosstrain.importers import modules
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.proof.comparison import Proof, perturbed
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.importers.proof.purity import Purity
from crosstrain.importers.tracing import trace
from crosstrain.models.layers.imported import Keras
from crosstrain.objectives.regression import Regression

file, output, *chosen = sys.argv[1:]
backend, spec = start_in_float64("tensorflow", Regression(4), 1)
examples = modules.named(f"{file}:examples")


def imported(name, shape):
    layer, input_spec = Keras(call=f"{file}:build", args={"name": name}), InputSpec(shape)
    factory = OriginalFactory.tried_out(ModelSource.fetched(layer, input_spec, name, None), 4, 0)
    original = factory.fresh(0, exact=True)
    tensors = original.tensors()
    traces, refusals = trace(factory, 0, "net", tensors, lambda _: None)
    start = {name: each.value for name, each in tensors.items()}
    batches = {INPUTS: examples(3, shape)}, {INPUTS: examples(4, shape)}
    refusals = refusals or Purity(original, input_spec, start, batches, True).refusals()
    if refusals:
        return {"refused": "\n".join(f"{place}: {cause}" for cause, place in refusals)}
    proof, graph = Proof(backend, spec, "net", input_spec), traces[0].without_modules
    weights = perturbed("net", graph, start)
    for number, (each, size) in enumerate([(traces[0], 5), (traces[0], 2), (traces[1], 3)]):
        fields = {INPUTS: examples(size, shape)}
        step = proof.step(original, each, weights, fields, number, each.training)
        if not step.holds:
            return {"problem": repr(next(e for e in step.comparisons if not e.ok))}
        weights = weights | step.original.statistics
    return {
        "ops": sorted({node.op for node in graph.nodes}),
        "carried": sorted(name.rpartition("/")[2] for name in graph.updates),
        "draws": len(traces[0].batch_axes),
        "mixes": [bool(Division(each.without_modules).mixing) for each in traces],
    }


found = {}
for name, (shape, _) in modules.named(f"{file}:MODELS").items():
    if not chosen or any(name.startswith(each) for each in chosen):
        try:
            found[name] = imported(name, shape)
        except CrosstrainError as error:
            found[name] = {"refused": str(error)}
        except Exception:
            found[name] = {"problem": traceback.format_exc()}
        print(name, found[name], file=sys.stderr)
Path(output).write_text(json.dumps(found))
