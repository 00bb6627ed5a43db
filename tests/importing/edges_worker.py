"""The backend's side of test_edges.py: an import's outputs at the points, and their gradients."""

import sys
from pathlib import Path

import numpy as np
from importing.originals.edges import POINTS

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.lowering import lowered
from crosstrain.backends.program import Program
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph

name, file = sys.argv[1:]
graph = Graph.read(Path(file)).in_mode(training=True)
graph = graph.computing({OUTPUTS: graph.layer_outputs["backbone"]})
spec = NetworkSpec(graph, None, preset="stock")
backend = start_backend(name, spec, ProcessGroup())
graph = lowered(spec, backend.preferences(spec), backend.ops).graph
program = Program(graph.computing({OUTPUTS: graph.outputs[OUTPUTS]}), backend.ops)


def forward(shifts):
    (outputs,), _ = program(shifts, [{INPUTS: backend.put(POINTS[None])}])
    return backend.ops.sum(outputs[OUTPUTS], (0, 1)), outputs[OUTPUTS]


shifts = {
    n: backend.variable(n, np.zeros(p.shape, np.float32)) for n, p in graph.parameters.items()
}
gradients, values = backend.differentiate(forward, shifts)
(gradient,) = map(backend.fetch, gradients.values())
np.savez(f"{name}.npz", values=backend.fetch(values)[0], gradients=gradient)
