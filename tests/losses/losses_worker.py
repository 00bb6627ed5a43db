"""Prove each loss in a file against its framework, at sizes that the trace never saw."""

import inspect
import json
import sys
from pathlib import Path

import numpy as np

from crosstrain.graph.division import Division
from crosstrain.graph.graph import INPUTS, OWN_LOSS, Input
from crosstrain.importers import modules
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import Figure, InputSpec
from crosstrain.importers.proof.comparison import Proof
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.importers.tracing import trace
from crosstrain.models.model import KINDS
from crosstrain.objectives.regression import Regression
from crosstrain.study.losses import Loss

kind, file, output, *chosen = sys.argv[1:]
layer = KINDS[kind](call=f"{file}:model")
backend, spec = start_in_float64(layer.backend, Regression(4), 1)


def examples(count):
    """The model gives four numbers for each. A loss takes the fields that its arguments name."""
    random = np.random.default_rng(count)
    labels = random.integers(4, size=count)
    listed = np.argsort(random.random((count, 4)))
    return {
        INPUTS: random.standard_normal((count, 6)),
        "values": 2 * random.standard_normal((count, 4)),
        "chances": random.dirichlet(np.ones(4), count) * (np.arange(4) != labels[:, None]),
        "bits": random.integers(2, size=(count, 4)).astype(float),
        "counts": random.poisson(2, (count, 4)).astype(float),
        "signs": random.choice([-1.0, 1.0], count),
        "labels": labels,
        "padded": np.where(np.arange(count) == 1, -100, labels),
        "pairs": random.integers(2, size=(count, 2)),
        "listed": np.where(np.arange(4) <= labels[:, None], listed, -1),
    }


def proven(name, function):
    targets = tuple(inspect.signature(function).parameters)[1:]
    arrays = ((each, examples(1)[each]) for each in targets)
    further = tuple(
        Input(each, (-1, *x.shape[1:]), "float" if x.dtype == float else "int", "target")
        for each, x in arrays
    )
    figures = {OWN_LOSS: Figure(Loss(call=f"{file}:LOSSES.{name}"), targets)}
    input_spec = InputSpec((6,), further=further, figures=figures, needs_one_output=False)
    factory = OriginalFactory(ModelSource.fetched(layer, input_spec, name, None), 4)
    original = factory.fresh(0, exact=True)
    tensors = original.tensors()
    traces, refusals = trace(factory, 0, "net", tensors, lambda _: None)
    if refusals:
        return {"problem": repr(refusals[0])}
    proof, start = Proof(backend, spec, "net", input_spec), {n: e.value for n, e in tensors.items()}
    # Zeros meet the kinks of many losses.
    for size, scale in ((7, 1), (4, 0), (3, 1)):
        fields = {n: x for n, x in examples(size).items() if n in (INPUTS, *targets)}
        weights = {n: x * (scale or name.startswith("smooth_")) for n, x in start.items()}
        step = proof.step(original, traces[0], weights, fields, 0, True)
        if not step.holds:
            return {"problem": f"{scale} {next(e for e in step.comparisons if not e.ok)!r}"}
        assert any(each.quantity.startswith("gradient") for each in step.comparisons)
    division = Division(traces[0].without_modules)
    return {"form": "mixes" if division.mixing else "reduces" if division.reducing else "adds"}


found = {}
for name, function in vars(modules.named(f"{file}:LOSSES")).items():
    if name in chosen or not chosen:
        try:
            found[name] = proven(name, function)
        except Exception as error:
            if chosen:
                raise
            found[name] = {"problem": f"{type(error).__name__}: {error}"}
Path(output).write_text(json.dumps(found))
