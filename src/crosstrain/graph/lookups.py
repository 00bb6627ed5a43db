"""Find the ids that are outside their table. Some kernels clamp those, and say nothing.

Ids that follow from an example are worked out here, in NumPy, before a framework sees them. Those
that depend on trained weights or on draws cannot be, so a bad one makes its row NaN.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, Fields, Graph, Node
from crosstrain.graph.on_host import NUMPY, values_of
from crosstrain.graph.operations import ELEMENTWISE, PRODUCTS, Shape
from crosstrain.graph.rewrites.exact import filled, in_exact_forms

Weights = Callable[[], Mapping[str, np.ndarray]]
"""A reader of a model's tensors, which is called only if an id depends on a frozen one."""
_VALUES_AT_ONCE = 2**20


class Lookups:
    """The places where a graph looks up ids that follow from an example."""

    def __init__(self, graph: Graph, weights: Weights | None = None) -> None:
        graph = in_exact_forms(graph)
        known = _computable(graph, with_frozen=weights is not None)
        self._tables = {n: rows for n, rows in _tables(graph).items() if n.inputs[-1] in known}
        indices = {node.inputs[-1]: node.inputs[-1] for node in self._tables}
        self._graph = replace(graph, updates={}).computing(indices)
        held = weights() if weights and self._graph.parameters else {}
        self._weights: Fields = {
            name: np.asarray(held[name], np.float32) for name in self._graph.parameters
        }

    def __bool__(self) -> bool:
        return bool(self._tables)

    def check(self, stored: Fields, read: Callable[[slice], Fields], whose: str) -> None:
        """`read` gives rows of the fields as the graph takes them. `whose` names the examples."""
        if not (self and (total := len(stored[INPUTS]))):
            return
        size = sum(stored[name][0].size for name in {INPUTS, *self._graph.inputs})
        for start in range(0, total, count := max(1, _VALUES_AT_ONCE // size)):
            stop = min(start + count, total)
            if found := self._outside(read(slice(start, stop))):
                # Halve the rows until only the first example with such an id is left.
                while stop - start > 1:
                    middle = (start + stop + 1) // 2
                    is_first = self._outside(read(slice(start, middle))) is not None
                    start, stop = (start, middle) if is_first else (middle, stop)
                node, index = self._outside(read(slice(start, stop))) or found
                rows, where = self._tables[node], f"in example {start + 1} of {whose}"
                raise CrosstrainError(
                    f"{node.layer}: the label {index} is not among the {rows} classes of its "
                    f"logits, {where} (counted from 1); give the model more outputs, or correct "
                    "the data"
                    if node.op == "cross_entropy"
                    else f"{node.layer}: the id {index} is outside its table of {rows} rows, "
                    f"{where} (counted from 1); give the table more rows, or correct the data"
                )

    def takes_every_token(self, tokens: np.ndarray, shape: Shape) -> bool:
        """Where each id depends on one token alone, trying each token spares a pass over a text."""
        is_by_token = all(
            node.op in ELEMENTWISE or _is_number(node) or self._is_flattening(node)
            for node in self._graph.nodes
        )
        if not is_by_token or self._weights or self._graph.inputs.keys() - {INPUTS}:
            return False
        rows = -(-len(tokens) // math.prod(shape))
        return not self._outside({INPUTS: np.resize(tokens, (rows, *shape))})

    def _is_flattening(self, node: Node) -> bool:
        """Any other reshape of tokens could set two of them side by side."""
        return node.op == "reshape" and (
            len(node.attributes["shape"]) == 1 or set(node.attributes["shape"]) == {1}
        )

    def _outside(self, batch: Fields) -> tuple[Node, int] | None:
        values = values_of(self._graph, batch | self._weights)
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
        if node.op in ("take", "gather", "scatter_add")
        and node.inputs[-1] not in known
        and graph.types[node.inputs[0]].dtype == "float"
    }

    def rule(b: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node not in tables:
            return None
        (x, *added, index), axis = (names[e] for e in node.inputs), node.attributes.get("axis", 1)
        inside = b.remainder(index, filled(b, index, tables[node]))
        rows = added[0] if added else b.node(node.op, x, inside, **node.attributes)
        shape = (*b.shape(index), *[1] * (len(b.shape(x)) - axis - 1))
        rows = b.where(b.reshape(b.equal(index, inside), shape=shape), rows, filled(b, x, math.nan))
        return b.scatter_add(x, rows, inside) if added else rows

    return rewritten(graph, rule) if tables else graph


def _tables(graph: Graph) -> dict[Node, int]:
    """Give the rows of each table whose ids may be outside it."""
    varying = graph.reached_from([*graph.inputs, *graph.parameters])
    largest = {node.outputs[0] for node in graph.of_op("argmax")}
    axes = {"take": 0, "gather": 1, "scatter_add": 1, "one_hot": 0, "cross_entropy": -1}
    return {
        node: node.attributes.get("depth")
        or graph.types[node.inputs[0]].shape[node.attributes.get("axis", axes[node.op])]
        for node in graph.of_op(*axes)
        if node.inputs[-1] in varying and not (node.op == "one_hot" and node.inputs[0] in largest)
        if {"mixes", "inside"}.isdisjoint(node.tags)
    }


def _computable(graph: Graph, *, with_frozen: bool) -> set[str]:
    """Frozen tensors may take part, but not in products, which would take as long as training."""
    moving = {*graph.trainable, *graph.updates}
    imported = (n for n, each in graph.parameters.items() if each.init.distribution == "imported")
    frozen = set(imported) - moving if with_frozen else set()
    known = {*graph.fields, *frozen}
    for node in graph.nodes:
        is_costly = node.op in PRODUCTS and not frozen.isdisjoint(node.inputs)
        if (
            node.op in NUMPY
            and "mixes" not in node.tags
            and known.issuperset(node.inputs)
            and not is_costly
        ):
            known.update(node.outputs)
    return known


def _is_number(node: Node) -> bool:
    return node.op == "constant" and math.prod(node.attributes["shape"]) == 1
