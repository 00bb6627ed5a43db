"""Put each of a file's `CASES` through the import's checks, and say what its graph holds."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, OWN_LOSS, Input
from crosstrain.importers import modules
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import Figure, InputSpec
from crosstrain.importers.proof.checks import ImportChecks
from crosstrain.importers.proof.comparison import Proof, perturbed
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.importers.tracing import trace
from crosstrain.models.layers.imported import Flax
from crosstrain.objectives.regression import Regression
from crosstrain.study.losses import Loss

file, output, *chosen = sys.argv[1:]
backend, spec = start_in_float64("jax", Regression(4), 1)


def checked(name, shape, loss=None):
    """A model takes floats of this shape, and a loss also takes six ids below 5."""

    def feed(count, start=0):
        random = np.random.default_rng(start)
        # Rounding makes ties and zeros, where gradients are a matter of convention.
        fields = {INPUTS: np.round(random.standard_normal((count, *shape)) * 4) / 4}
        return fields | ({"ids": random.integers(5, size=(count, 6))} if loss else {})

    input_spec = InputSpec(shape)
    if loss:
        figures = {OWN_LOSS: Figure(Loss(call=f"{file}:{loss}"), ("ids",))}
        further = (Input("ids", (-1, 6), "int", "target"),)
        input_spec = InputSpec(shape, further=further, figures=figures, needs_one_output=False)
    source = ModelSource.fetched(Flax(call=f"{file}:{name}"), input_spec, name, None)
    factory = OriginalFactory.tried_out(source, 4, 0)
    tensors = factory.fresh(0).tensors()
    start = {own: each.value for own, each in tensors.items()}
    traces, refusals = trace(factory, 0, "net", tensors, lambda _: None)
    proof = Proof(backend, spec, "net", input_spec, to_input=True)
    ImportChecks(factory, proof, feed, traces, 0, start, nullcontext)._check_purity(refusals)
    original, graph = factory.fresh(0, feed(2), exact=True), traces[0].without_modules
    moved = perturbed("net", graph, start)
    for number, (each, own) in enumerate(
        zip([traces[0], *traces], [start, moved, moved], strict=True)
    ):
        step = proof.step(original, each, own, feed(4, number), number, each.training)
        if not step.holds:
            return {"problem": repr(next(e for e in step.comparisons if not e.ok))}
    return {
        "ops": sorted({node.op for node in graph.nodes}),
        "trainable": [each.removeprefix("net.") for each in graph.trainable],
        "updates": sorted(each.removeprefix("net.") for each in graph.updates),
        "draws": [len(each.batch_axes) for each in traces],
        "mixes": sorted({node.scope.line for node in graph.nodes if "mixes" in node.tags}),
        "classes": graph.classes,
        "lines": sorted({node.scope.line or "" for node in graph.nodes}),
        "float32": sorted({node.op for node in graph.nodes if "float32" in node.tags}),
    }


found = {}
for name, case in modules.named(f"{file}:CASES").items():
    if name in chosen or not chosen:
        try:
            found[name] = checked(name, *case)
        except CrosstrainError as error:
            found[name] = {"problem": str(error)}
        except Exception as error:
            if chosen:
                raise
            found[name] = {"problem": f"{type(error).__name__}: {error}"}
Path(output).write_text(json.dumps(found))
