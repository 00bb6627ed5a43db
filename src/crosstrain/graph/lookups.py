"""Find the ids that are outside their table. Some kernels clamp those, and say nothing.

Ids that follow from an example are worked out here, in NumPy, before a framework sees them. Those
that depend on trained weights or on draws cannot be, so a bad one makes its row NaN.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, Graph, Node
from crosstrain.graph.operations import ELEMENTWISE, PRODUCTS, Shape
from crosstrain.graph.rewrites.exact import filled, in_exact_forms

Weights = Callable[[], Mapping[str, np.ndarray]]
"""A reader of a model's tensors, which is called only if an id depends on a frozen one."""
_VALUES_AT_ONCE = 2**20
_TYPES = {"float": np.float32, "int": np.int64, "bool": np.bool_}
_SAME = """
    negative abs sign exp expm1 log log1p sqrt sin cos tanh add subtract multiply divide remainder
    maximum where equal less less_equal bitwise_and
"""
_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME.split()},
    **dict.fromkeys(("identity", "stop_gradient"), np.asarray),
    "constant": lambda value, shape, dtype: np.array(value, _TYPES[dtype]),
    "arange": lambda length: np.arange(length),
    "cast": lambda x, dtype: x.astype(_TYPES[dtype]),
    "pow": operator.pow,
    "power": lambda x, exponent: x**exponent,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sum": lambda x, axes, keep=False: x.sum(axes, keepdims=keep),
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
    "linear": lambda x, weight, bias=0, *, weight_layout: (
        x @ (weight.T if weight_layout == "OI" else weight) + bias
    ),
}


class Lookups:
    """The places where a graph looks up ids that follow from an example."""

    def __init__(self, graph: Graph, weights: Weights | None = None) -> None:
        graph = in_exact_forms(graph)
        known = _computable(graph, with_frozen=weights is not None)
        self._tables = {n: rows for n, rows in _tables(graph).items() if n.inputs[-1] in known}
        indices = {node.inputs[-1]: node.inputs[-1] for node in self._tables}
        self._graph = replace(graph, updates={}).computing(indices)
        held = weights() if weights and self._graph.parameters else {}
        self._weights = {name: np.float32(held[name]) for name in self._graph.parameters}

    def __bool__(self) -> bool:
        return bool(self._tables)

    def check(
        self, examples: np.ndarray, transform: Callable[[np.ndarray], np.ndarray], whose: str
    ) -> None:
        """`whose` names the examples, as in "the train split"."""
        if not (self and len(examples)):
            return
        count = max(1, _VALUES_AT_ONCE // examples[0].size)
        for start in range(0, len(examples), count):
            batch = transform(np.asarray(examples[start : start + count]))
            if found := self._outside(batch):
                # Halve the batch until only its first example with such an id is left.
                place = start
                while len(batch) > 1:
                    first, rest = np.array_split(batch, 2)
                    is_first = self._outside(first) is not None
                    batch, place = (first, place) if is_first else (rest, place + len(first))
                node, index = self._outside(batch) or found
                raise CrosstrainError(
                    f"{node.layer}: the id {index} is outside its table of {self._tables[node]} "
                    f"rows, in example {place + 1} of {whose} (counted from 1); give the table "
                    "more rows, or correct the data"
                )

    def takes_every_token(self, tokens: np.ndarray, shape: Shape) -> bool:
        """Where each id depends on one token alone, trying each token spares a pass over a text."""
        is_by_token = all(
            node.op in ELEMENTWISE or _is_number(node) or self._is_flattening(node)
            for node in self._graph.nodes
        )
        if not is_by_token or self._weights:
            return False
        return not self._outside(np.resize(tokens, (-(-len(tokens) // math.prod(shape)), *shape)))

    def _is_flattening(self, node: Node) -> bool:
        """Any other reshape of tokens could set two of them side by side."""
        return node.op == "reshape" and (
            len(node.attributes["shape"]) == 1 or set(node.attributes["shape"]) == {1}
        )

    def _outside(self, batch: np.ndarray) -> tuple[Node, int] | None:
        values: dict[str, Any] = {INPUTS: batch, **self._weights}
        with np.errstate(all="ignore"):
            for node in self._graph.nodes:
                made = _NUMPY[node.op](*(values[name] for name in node.inputs), **node.attributes)
                several = made if isinstance(made, list) else [made]
                values.update(zip(node.outputs, several, strict=True))
        for node, rows in self._tables.items():
            index = np.asarray(values[node.inputs[-1]])
            if len(outside := index[(index < 0) | (index >= rows)]):
                return node, int(outside[0])
        return None


def guarded(graph: Graph) -> Graph:
    """Give a row of NaN for each id outside its table that `Lookups` cannot foresee."""
    known = _computable(graph, with_frozen=True)
    tables = {
        node: rows
        for node, rows in _tables(graph).items()
        if node.op == "take"
        and node.inputs[1] not in known
        and graph.types[node.inputs[0]].dtype == "float"
    }

    def rule(b: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node not in tables:
            return None
        (x, index), axis = (names[value] for value in node.inputs), node.attributes["axis"]
        inside = b.remainder(index, filled(b, index, tables[node]))
        rows = b.take(x, inside, axis=axis)
        shape = (*b.shape(index), *[1] * (len(b.shape(x)) - axis - 1))
        return b.where(b.reshape(b.equal(index, inside), shape=shape), rows, filled(b, x, math.nan))

    return rewritten(graph, rule) if tables else graph


def _tables(graph: Graph) -> dict[Node, int]:
    """Give the rows of each table whose ids may be outside it."""
    varying = graph.reached_from([*graph.inputs, *graph.parameters])
    largest = {node.outputs[0] for node in graph.of_op("argmax")}
    return {
        node: node.attributes.get("depth")
        or graph.types[node.inputs[0]].shape[node.attributes["axis"]]
        for node in graph.of_op("take", "one_hot")
        if node.inputs[-1] in varying and not (node.op == "one_hot" and node.inputs[0] in largest)
    }


def _computable(graph: Graph, *, with_frozen: bool) -> set[str]:
    """Frozen tensors may take part, but not in products, which would take as long as training."""
    moving = {*graph.trainable, *graph.updates}
    imported = (n for n, each in graph.parameters.items() if each.init.distribution == "imported")
    frozen = set(imported) - moving if with_frozen else set()
    known = {INPUTS, *frozen}
    for node in graph.nodes:
        is_costly = node.op in PRODUCTS and not frozen.isdisjoint(node.inputs)
        if node.op in _NUMPY and known.issuperset(node.inputs) and not is_costly:
            known.update(node.outputs)
    return known


def _is_number(node: Node) -> bool:
    return node.op == "constant" and math.prod(node.attributes["shape"]) == 1
