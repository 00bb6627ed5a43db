"""The backend's side of test_high_level.py: an import's results, with and without its kernels."""

import sys
from pathlib import Path

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.program import Program
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import in_layouts

name, file = sys.argv[1:]
spec = NetworkSpec(Graph.read(Path(file)), None, preset="stock", precision="float64")
backend = start_backend(name, spec, ProcessGroup())


def results(kernels):
    graph = in_layouts(in_exact_forms(spec.graph, kernels), backend.preferences(spec).layouts)
    random, program = np.random.default_rng(0), Program(graph, backend.ops)
    inputs = {INPUTS: backend.put(random.standard_normal((5, *graph.in_shape)))}
    weights = {
        name: backend.variable(name, random.standard_normal(each.shape))
        for name, each in graph.parameters.items()
    }

    def forward(weights):
        (outputs,), _ = program(weights, [inputs])
        return backend.ops.sum(outputs[OUTPUTS], (0, 1)), outputs

    gradients, outputs = backend.differentiate(forward, weights)
    found = {name: backend.fetch(value) for name, value in (gradients | outputs).items()}
    return found | {"operations": [node.op for node in graph.nodes]}


np.savez("kernels.npz", **results(backend.ops.has_kernel))
np.savez("default.npz", **results(None))
