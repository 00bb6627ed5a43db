"""A run's graph as a PyTorch module, so that `diff` can take it as a side.

It calls PyTorch's usual functions, which `diff` knows, and shares nothing with the printer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.program import Program
from crosstrain.backends.torch.kernels import Kernels
from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Input, Node
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import Layouts, in_layouts
from crosstrain.models.weights import read_weights
from crosstrain.port.source.run_files import GRAPHS, RunSide

_ZEROS = "zeros/"
_CHANNEL_DROPOUTS = {3: functional.dropout1d, 4: functional.dropout2d, 5: functional.dropout3d}


class _Operations(Kernels):
    def take(self, x: Value, index: Value, axis: int) -> Value:
        is_table = axis == 0 and x.ndim == 2
        return functional.embedding(index, x) if is_table else super().take(x, index, axis)

    def dropout(self, x: Value, mask: Value, rate: float) -> Value:
        if mask.shape == x.shape:
            return functional.dropout(x, rate)
        if mask.shape == (*x.shape[:2], *[1] * (x.ndim - 2)):
            return _CHANNEL_DROPOUTS[x.ndim](x, rate)
        return x * (torch.rand(mask.shape) >= rate) / (1 - rate)

    def batch_norm_training(  # type: ignore[override]
        self, x: Value, weight: Value, bias: Value, mean: Value, variance: Value, **options: Any
    ) -> tuple[Value, ...]:
        axis, momentum = options["axis"], options["momentum"]
        with torch._C.DisableTorchFunction():
            kept = variance.detach() * momentum
        given = x.movedim(axis, 1), mean, variance, weight, bias
        y = functional.batch_norm(*given, True, 1 - momentum, options["epsilon"])
        if not options.get("unbiased"):
            # PyTorch has stored the unbiased variance.
            with torch._C.DisableTorchFunction():
                variance.data.sub_((variance - kept) * (x.shape[axis] / x.numel()))
        return y.movedim(1, axis), mean, variance


def _with_whole_lookups(graph: Graph) -> Graph:
    """A graph flattens the ids first, which hides from `diff` that a padding row does not learn."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        take = graph.producers.get(node.inputs[0]) if node.op == "reshape" else None
        if not (take and take.op == "take" and take.attributes["axis"] == 0):
            return None
        flat, shape = graph.producers.get(take.inputs[1]), graph.types[node.outputs[0]].shape
        if not (flat and flat.op == "reshape" and graph.types[flat.inputs[0]].shape == shape[:-1]):
            return None
        table, ids = names[take.inputs[0]], names[flat.inputs[0]]
        return builder.take(table, ids, axis=0) if len(builder.shape(table)) == 2 else None

    return rewritten(graph, rule)


def _with_expansions(graph: Graph) -> Graph:
    """A graph repeats a value by adding zeros, which `diff` would take for arithmetic on it."""

    def is_zeros(value: str) -> bool:
        node = graph.producers.get(value)
        if node and node.op in ("reshape", "add"):
            return all(map(is_zeros, node.inputs))
        is_constant = node and node.op == "constant" and not np.any(node.attributes["value"])
        return bool(node and (is_constant or "zeros" in node.tags))

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node.op != "add" or not is_zeros(node.inputs[1]):
            return None
        old, new = (graph.types[each].shape for each in (node.inputs[0], node.outputs[0]))
        axes = [axis for axis, length in enumerate(old) if length != new[axis]]
        if len(old) != len(new) or len(axes) != 1:
            return None
        index = Input(_ZEROS + node.outputs[0], (new[axes[0]],), "int", "mask")
        return builder.take(names[node.inputs[0]], builder.declare(index), axis=axes[0])

    return rewritten(graph, rule)


class Run(torch.nn.Module):
    def __init__(self, folder: str, weights: str, side: dict[str, Any]) -> None:
        super().__init__()
        self._side, self._programs = RunSide.model_validate(side), dict[Any, Program]()
        graphs = {training: Graph.read(Path(folder, name)) for training, name in GRAPHS.items()}
        for precision in ("float32", "float64"):
            spec = NetworkSpec(graphs[True], cast(Any, None), (), "stock", precision)
            for training, graph in graphs.items():
                own = in_exact_forms(_with_expansions(graph), (ops := _Operations(spec)).has_kernel)
                own = in_layouts(_with_whole_lookups(own), Layouts("NCHW"))
                self._programs[training, getattr(torch, precision)] = Program(own, ops)
        parameters = graphs[False].parameters | graphs[True].parameters
        norms = [e for g in graphs.values() for e in g.of_op("batch_norm", "batch_norm_training")]
        # `diff` tells a norm's statistics from other buffers by their names.
        ends = {e.inputs[n]: end for e in norms for n, end in ((3, "mean"), (4, "var"))}
        self._names = {name: name.replace(".", "/") for name in parameters}
        for name, x in read_weights(Path(weights), parameters.values()).items():
            if name in ends:
                self._names[name] = f"{self._names[name].rpartition('/')[0]}/running_{ends[name]}"
            if parameters[name].kind == "statistic" or name in ends:
                self.register_buffer(self._names[name], torch.tensor(x))
            else:
                own = torch.nn.Parameter(torch.tensor(x), parameters[name].trainable)
                self.register_parameter(self._names[name], own)

    def forward(self, *xs: Value) -> list[Value]:
        state = {name: getattr(self, own) for name, own in self._names.items()}
        dtype = next((x.dtype for x in state.values()), torch.get_default_dtype())
        program, side = self._programs[self.training, dtype], self._side
        graph, rows = program.graph, zip(side.roles, xs, side.orders, strict=True)
        given = {role: x.permute(order) if order else x for role, x, order in rows}
        for name, each in graph.inputs.items():
            if each.kind == "mask":
                ones = torch.ones([-n * len(xs[0]) if n < 0 else n for n in each.shape])
                given[name] = 0 * ones.long() if name.startswith(_ZEROS) else ones
        held = {
            name: state[name].permute(each.order) if each.order else state[name]
            for name, each in graph.parameters.items()
        }
        (outputs,), moved = program(held, [given])
        for name in (name for name, x in moved.items() if x is not held[name]):
            with torch.no_grad():
                held[name].copy_(moved[name])
        pairs = zip(outputs.values(), side.output_orders, strict=True)
        return [y if list(order) == sorted(order) else y.permute(order) for y, order in pairs]
