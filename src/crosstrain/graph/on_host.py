"""Run the cheap part of a graph in NumPy, before any framework sees a batch."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from crosstrain.graph.graph import Graph

DTYPES = {"float": np.float32, "int": np.int64, "bool": np.bool_}
_SAME = """
    negative abs sign exp expm1 log log1p sqrt sin cos tanh add subtract multiply divide remainder
    maximum where equal less less_equal bitwise_and
"""
NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **dict.fromkeys(("identity", "stop_gradient"), np.asarray),
    "constant": lambda value, shape, dtype: np.array(value, DTYPES[dtype]),
    "arange": lambda length: np.arange(length),
    "cast": lambda x, dtype: x.astype(DTYPES[dtype]),
    "pow": operator.pow,
    "power": lambda x, exponent: x**exponent,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sum": lambda x, axes, keep=False: x.sum(axes, keepdims=keep),
    "batch_sum": lambda x, axes, keep=False: x.sum(axes, np.float64, keepdims=keep),
    "batch_size": lambda x: np.float32(len(x)),
    "mean": lambda x, axes, keep=False: x.mean(axes, keepdims=keep),
    "max": lambda x, axes, keep=False: x.max(axes, keepdims=keep),
    "global_avg_pool": lambda x, layout: x.mean(tuple(map(layout.index, "HW"))),
    "argmax": lambda x, axis: x.argmax(axis),
    "one_hot": lambda x, depth: np.float32(x[..., None] == np.arange(depth)),
    "reshape": lambda x, shape: x.reshape([max(length, -1) for length in shape]),
    "flatten": lambda x, layout: x.transpose([*map(layout.index, "NCHW")]).reshape(len(x), -1),
    "transpose": lambda x, order: x.transpose(order),
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "split": lambda x, axis, lengths: np.split(x, np.cumsum(lengths)[:-1], axis),
    "slice": lambda x, axis, start, stop, step=1: x.take(np.arange(start, stop, step), axis),
    "pad": lambda x, widths, value=0.0: np.pad(x, widths, constant_values=value),
    "take": lambda x, index, axis: x.take(index, axis, mode="clip"),
    "gather": lambda x, index: np.take_along_axis(x, index.clip(0, x.shape[1] - 1)[..., None], 1),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "linear": lambda x, weight, bias=0, *, weight_layout: (
        x @ (weight.T if weight_layout == "OI" else weight) + bias
    ),
}


def values_of(graph: Graph, given: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Compute every value from the inputs and the parameters. All operations must be in NUMPY."""
    types = graph.types
    values: dict[str, Any] = {
        n: np.asarray(given[n], DTYPES[types[n].dtype]) for n in (*graph.inputs, *graph.parameters)
    }
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            made = NUMPY[node.op](*(values[name] for name in node.inputs), **node.attributes)
            values.update(
                zip(node.outputs, made if isinstance(made, list) else [made], strict=True)
            )
    return values
