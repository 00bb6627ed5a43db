"""Prove each of PyTorch's operations on the sample inputs that PyTorch's own tests use."""

import json
import sys
import unittest
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from crosstrain.graph.graph import INPUTS
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.proof.comparison import Proof
from crosstrain.importers.proof.feed import start_in_float64
from crosstrain.importers.torch.importer import Original
from crosstrain.importers.tracer import Tracer
from crosstrain.importers.tracing import finished, parameters_of
from crosstrain.objectives.regression import Regression

# The samples' module imports this for a base class alone.
sys.modules["expecttest"] = SimpleNamespace(TestCase=unittest.TestCase)
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

SPEC, MOST_VALUES = InputSpec((1,)), 4000


class Sample(torch.nn.Module):
    """Every tensor is a weight, so that none is computed away as a constant."""

    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.types = {n: x.dtype for n, x in enumerate(self.leaves) if torch.is_tensor(x)}
        for place in self.types:
            x, self.leaves[place] = self.leaves[place], None
            own = torch.nn.Parameter(x.detach().double().clone(), x.requires_grad)
            self.register_parameter(f"tensor{place}", own)

    def forward(self, x):
        own = {n: getattr(self, f"tensor{n}").to(dtype) for n, dtype in self.types.items()}
        leaves = [own.get(n, each) for n, each in enumerate(self.leaves)]
        args, kwargs = tree_unflatten(leaves, self.structure)
        results = (y for y in tree_leaves(self.op(*args, **kwargs)) if torch.is_tensor(y))
        return torch.cat([y.flatten().double() for y in results]) * x


class Given(Original):
    def _make(self, layer, args, seed):
        return layer


def is_usable(model):
    """The proof takes real, finite numbers, and a graph has no empty tensors."""
    try:
        y = model(torch.ones(1, 1))
        gradients = (
            torch.autograd.grad(y.sum(), learning, allow_unused=True)
            if (learning := [x for x in model.parameters() if x.requires_grad and y.requires_grad])
            else []
        )
    except Exception:
        return False
    tensors = [y, *model.parameters(), *(each for each in gradients if each is not None)]
    return all(
        x.layout == torch.strided and 0 < x.numel() < MOST_VALUES and x.isfinite().all()
        for x in tensors
    )


def models_of(info, count):
    torch.manual_seed(0)
    dtypes = info.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float64, torch.int64) if each in dtypes), None)
    learns = dtype == torch.float64 and info.supports_autograd
    samples = list(info.sample_inputs("cpu", dtype, learns)) if dtype else []
    # Its wrapper sets a seed, which no model does.
    op = getattr(torch.nn.functional, info.name.removeprefix("nn.functional."), None)
    op = op if info.name.startswith("nn.functional.") and op else info.op
    order = np.random.default_rng(0).permutation(len(samples))
    usable = filter(is_usable, (Sample(op, samples[n]) for n in order))
    return [model for _, model in zip(range(count), usable, strict=False)]


def fault_of(model):
    original = Given(model, {}, SPEC, 0, True)
    tensors = original.tensors()
    tracer = Tracer("net", SPEC, parameters_of("net", tensors), training=True)
    tracer.may_cross = True
    results = original.trace(tracer, *tracer.arguments)
    if tracer.refusals:
        return f"refused: {tracer.refusals[0][0]}"
    start, inputs = {n: e.value for n, e in tensors.items()}, {INPUTS: np.array([[1.0], [-2.0]])}
    step = proof.step(original, finished(tracer, results, True), start, inputs, 0, True)
    return next((f"wrong: {e.quantity} {e.error:.1g}" for e in step.comparisons if not e.ok), None)


warnings.simplefilter("ignore")
output, count, *chosen = sys.argv[1:]
with torch.backends.__allow_nonbracketed_mutation():
    proof, found = Proof(*start_in_float64("torch", Regression(1), 1), "net", SPEC), {}
# The samples of `empty` and its kin hold whatever the memory did.
known = (each for each in op_db if "empty" not in each.name)
for info in (each for each in known if each.name in chosen or not chosen):
    for model in models_of(info, int(count)):
        try:
            fault = fault_of(model)
        except Exception as error:
            fault = f"crash: {type(error).__name__}: {error}"
        found.setdefault(info.name, []).append(fault)
Path(output).write_text(json.dumps(found))
