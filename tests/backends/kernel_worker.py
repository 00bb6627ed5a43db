"""The other side of test_kernels.py: run each case in a backend, an export, or plain PyTorch."""

import importlib
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from kernel_cases import CASES, cotangent, graph_of

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup, State
from crosstrain.backends.network import GraphNetwork
from crosstrain.backends.program import Program
from crosstrain.graph.graph import Graph
from crosstrain.graph.lookups import guarded
from crosstrain.graph.operations import HIGH_LEVEL
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import in_layouts
from crosstrain.stages.export import exportable


def in_pytorch(case):
    import torch

    values = [np.ones(x.shape[1:]) for x in case.inputs if x.dtype == float] + case.weights
    weights = [torch.tensor(each, requires_grad=True) for each in values]
    left = iter(weights)
    xs = [torch.tensor(x) * (next(left) if x.dtype == float else 1) for x in case.inputs]
    results = case.theirs(torch, *xs, *left)
    results = results if isinstance(results, list) else [results]
    sum((y * torch.tensor(cotangent(y.shape))).sum() for y in results).backward()
    found = {f"result{n}": y.numpy(force=True) for n, y in enumerate(results)}
    return found | {f"weight{n}": x.grad for n, x in enumerate(weights) if x.grad is not None}


def in_onnx(case):
    from crosstrain.exporters import onnx

    graph, weights = graph_of(case)
    onnx.save(graph, weights, Path("model.onnx"))
    found = onnx.load_and_run(Path("model.onnx"), *served(case, graph))
    return dict(zip(graph.outputs, found, strict=True))


def in_export(spec, case):
    graph, weights = graph_of(case)
    backend = start_backend(name, spec, ProcessGroup())
    network = GraphNetwork(backend, replace(spec, graph=exportable(graph)))
    network.write_state(State({own: np.float32(weights[own]) for own in graph.parameters}))
    exporter = importlib.import_module(f"crosstrain.exporters.{name}")
    inputs, outputs = {own: f"x{own}" for own in graph.inputs}, list(graph.outputs)
    exporter.save(network, inputs, outputs, saved := Path(mkdtemp(dir=folder)))
    found = exporter.load_and_run(saved, outputs, *served(case, graph))
    return dict(zip(outputs, found, strict=True))


def served(case, graph):
    xs = (case.inputs[int(own)] for own in graph.inputs)
    return [np.float32(x) if x.dtype == float else x for x in xs]


def in_backend(spec, has_kernels, case):
    backend = start_backend(name, spec, ProcessGroup())
    ops, (graph, weights) = backend.operations(spec), graph_of(case)
    graph = Graph.from_json(graph.to_json())
    graph = guarded(in_exact_forms(graph, ops.has_kernel if has_kernels else None))
    graph = in_layouts(graph, backend.preferences(replace(spec, preset="stock")).layouts)
    program, state = Program(graph, ops), {}
    orders = {n: e.order or range(len(e.shape)) for n, e in graph.parameters.items()}
    for own, order in orders.items():
        state[own] = backend.variable(
            own, np.array(weights[own].transpose(order), spec.dtype, order="C")
        )
    arrays = {n: case.inputs[int(n)].astype(ops.dtype(e.dtype)) for n, e in graph.inputs.items()}
    shapes = {
        k: tuple(3 if n < 0 else n for n in graph.types[v].shape) for k, v in graph.outputs.items()
    }

    def compute(state, shards):
        def forward(variables):
            (outputs,), _ = program(variables, [{n: backend.put(x) for n, x in shards[0].items()}])
            weighted = (
                ops.cast(y, "float") * ops.constant(cotangent(shapes[k]), (), "float")
                for k, y in outputs.items()
            )
            idle = sum(ops.sum_of_squares(x) * 0 for x in variables.values())
            return sum((ops.sum(ops.reshape(y, (-1,)), (0,)) for y in weighted), idle), outputs

        gradients, outputs = backend.differentiate(forward, state)
        return outputs | gradients

    signature = [[{own: graph.types[own] for own in arrays}]]
    found = backend.compile(compute, state, spec, signature)([arrays])
    found = {own: backend.fetch(value) for own, value in found.items()}
    found |= {own: found[own].transpose(np.argsort(order)) for own, order in orders.items()}
    return found | {"has_kernel": any(graph.of_op(*HIGH_LEVEL))}


name, device, folder, *ways = sys.argv[1:]
for way in ways:
    form, _, precision = way.partition("-")
    spec = NetworkSpec(
        Graph({}, {}, (), {}), None, preset="stock", precision=precision, device=device
    )
    run = {
        "pytorch": in_pytorch,
        "onnx": in_onnx,
        "export": partial(in_export, spec),
        "stock": partial(in_backend, spec, True),
        "tuned": partial(in_backend, replace(spec, preset="tuned"), True),
        "default": partial(in_backend, spec, False),
    }[form]
    for label, case in CASES.items():
        # A framework may crash, which leaves no traceback.
        print(way, label, flush=True)
        try:
            np.savez(Path(folder, f"{way}-{label}.npz"), **run(case))
        except Exception:
            Path(folder, f"{way}-{label}.txt").write_text(traceback.format_exc())
