"""The framework's side of test_conformance.py: run each case as a graph of one node."""

import sys
import traceback
from dataclasses import replace
from functools import partial
from inspect import isfunction
from pathlib import Path

import numpy as np
from conformance_cases import CASES, differentiable, weighting

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.operations import Operations
from crosstrain.backends.program import Program
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import Graph, Input
from crosstrain.graph.rewrites.layouts import in_layouts

DTYPES = {"float64": "float", "int64": "int"}


def graph_of(case):
    builder = Builder()
    inputs = [
        builder.declare(Input(str(n), x.shape, DTYPES.get(x.dtype.name, x.dtype.name), "features"))
        for n, x in enumerate(case.inputs)
    ]
    made = builder.node(case.op, *inputs, **case.attributes)
    results = {f"result{n}": x for n, x in enumerate([made] if isinstance(made, str) else made)}
    if not differentiable(case):
        return builder.finish(results)
    first = results["result0"]
    weighted = builder.multiply(first, builder.constant(weighting(case, builder.shape(first))))
    # The first input is in the sum too, times zero, so that it always has some gradient.
    idle = builder.multiply(
        builder.sum_of_squares(inputs[differentiable(case)[0]]), builder.constant(0)
    )
    total = builder.sum(
        builder.reshape(weighted, shape=(np.prod(builder.shape(first), dtype=int).item(),)),
        axes=(0,),
    )
    return builder.finish(results | {"loss": builder.add(total, idle)})


def run(backend, spec, ops, case):
    graph = in_layouts(graph_of(case), backend.preferences(spec).layouts)
    program = Program(graph, ops)
    arrays = {
        str(n): x.astype(ops.dtype(graph.types[str(n)].dtype)) for n, x in enumerate(case.inputs)
    }
    state = {str(n): backend.variable(str(n), arrays.pop(str(n))) for n in differentiable(case)}

    def compute(state, shards):
        given = [{name: backend.put(x) for name, x in shards[0].items()}]

        def forward(variables):
            (outputs,), _ = program(variables, given)
            return outputs.pop("loss", None), outputs

        gradients, outputs = backend.differentiate(forward, state) if state else forward({})
        return outputs | {f"gradient{name}": x for name, x in (gradients or {}).items()}

    signature = [[{name: graph.types[name] for name in arrays}]]
    found = backend.compile(compute, state, spec, signature)([arrays])
    shapes = {f"shape-{k}": graph.types[v].shape for k, v in graph.outputs.items() if k != "loss"}
    return {name: backend.fetch(value) for name, value in found.items()} | shapes


name, device, folder, *ways = sys.argv[1:]
for way in ways:
    preset, precision = way.split("-")
    spec = NetworkSpec(
        Graph({}, {}, (), {}), None, preset=preset, precision=precision, device=device
    )
    spec = replace(spec, preset="stock") if preset == "default" else spec
    backend = start_backend(name, spec, ProcessGroup())
    ops = backend.operations(spec)
    if preset == "default":
        for method, function in vars(Operations).items():
            if isfunction(function) and not method.startswith("_"):
                setattr(ops, method, partial(function, ops))
    for number, case in enumerate(CASES):
        try:
            np.savez(Path(folder, f"{way}-{number}.npz"), **run(backend, spec, ops, case))
        except Exception:
            Path(folder, f"{way}-{number}.txt").write_text(traceback.format_exc())
