"""Replace an import's tagged nodes by forms that also hold at zeros, ties and extremes."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.high_level import Keeps, in_default_forms
from crosstrain.graph.tags import WRAPPING, Tag

_COMPARISONS = ("equal", "less", "less_equal")
_OF_INTEGERS = {
    *("add", "subtract", "multiply", "negative", "abs", "sign", "where", "sum", "max"),
    *("stop_gradient", "reshape", "transpose", "slice", "take", "concat", "cast"),
    *("gather", "scatter_add", "cumsum"),
}


def in_exact_forms(graph: Graph, keeps: Keeps | None = None) -> Graph:
    graph = in_default_forms(graph, keeps)
    if not any(set(node.tags) - {"float32"} for node in graph.nodes):
        return graph
    return rewritten(rewritten(graph, _ExactForms(graph).rule), _ExactIntegers().rule)


def filled(builder: Builder, like: str, value: float) -> str:
    """Make a constant with the rank and the type of `like`."""
    shape, dtype = builder.types[like]
    return builder.constant(np.full((1,) * len(shape), value).tolist(), dtype)


class _ExactForms:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._learning = graph.producers, graph.reached_from(graph.trainable)
        self._rows: dict[str, str] = {}
        """For each maximum down a column, the row that won."""

    def rule(self, builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        self._b, self._names = builder, names
        forms: dict[tuple[Tag, str], Callable[..., str | None]] = {
            ("zeros", "multiply"): self._zeros,
            ("power", "multiply"): self._power,
            ("power", "exp"): lambda _, x: x,
            ("log1p", "log"): lambda node, _: builder.log1p(self._operands(node)[0]),
            ("expm1", "subtract"): lambda node, *_: builder.expm1(self._operands(node)[0]),
            ("deviation", "sqrt"): self._deviation,
            ("midpoint", "multiply"): self._midpoint,
            ("inclusive", "less"): lambda _, a, b: builder.less_equal(a, b),
            ("exclusive", "less_equal"): lambda _, a, b: builder.less(a, b),
            ("halving", "where"): self._halving,
            ("masked", "softmax"): self._masked_softmax,
            ("from_end", "take"): self._take,
            ("from_end", "remainder"): lambda _, index, length: self._from_end(index, length),
            ("first_tie", "max"): self._first_tie,
            ("first_row", "max"): self._first_tie,
            ("first_row", "concat"): self._with_rows,
            ("first_tie", "slice"): self._with_rows,
        }
        form = next(filter(None, (forms.get((tag, node.op)) for tag in node.tags)), None)
        return form(node, *(names[value] for value in node.inputs)) if form else None

    def _operands(self, node: Node) -> list[str]:
        """List the inputs of the node that makes this one's first input."""
        return [self._names[value] for value in self._producers[node.inputs[0]].inputs]

    def _zeros(self, _: Node, x: str, __: str) -> str:
        """An infinity times 0 would not be a number."""
        return self._b.cast(self._b.less(x, x), dtype="float")

    def _base(self, value: str) -> str | None:
        while (producer := self._producers.get(value)) and producer.op == "reshape":
            value = producer.inputs[0]
        is_log = producer is not None and producer.op == "log" and "power" in producer.tags
        return self._names[producer.inputs[0]] if producer and is_log else None

    def _power(self, node: Node, *factors: str) -> str | None:
        b, bases = self._b, list(map(self._base, node.inputs))
        if not (x := bases[0] or bases[1]):
            return None
        at = 1 if bases[0] else 0
        exponent = b.stop_gradient(factors[at])
        zero, one = filled(b, x, 0), filled(b, x, 1)
        # The gradient of 0 ** 0 would be 0 times an infinity.
        y = b.pow(b.where(b.equal(exponent, zero), one, x), exponent)
        if node.inputs[at] not in self._learning:
            return y
        # This factor is 1. Its gradient is log(x), and NaN for a negative x unless that is spared.
        x = b.stop_gradient(x)
        is_spared = b.less_equal(x, zero) if "positive_base" in node.tags else b.equal(x, zero)
        change = b.multiply(b.subtract(factors[at], exponent), b.log(b.where(is_spared, one, x)))
        return b.multiply(y, b.exp(b.where(b.less(x, zero), zero, change)))

    def _deviation(self, _: Node, variance: str) -> str:
        b = self._b
        is_zero = b.equal(variance, zero := filled(b, variance, 0))
        return b.where(is_zero, zero, b.sqrt(b.where(is_zero, filled(b, variance, 1), variance)))

    def _midpoint(self, node: Node, _: str, half: str) -> str:
        """The sum would overflow where both are a mask's least value."""
        b, operands = self._b, self._operands(node)
        if b.types[operands[0]].dtype != "float" or self._producers[node.inputs[0]].op != "add":
            # Integers have no gradient to share, so either of the two will do.
            while node.op != "add":
                node = self._producers[node.inputs[0]]
            return b.cast(self._names[node.inputs[0]], dtype="float")
        return b.add(*(b.multiply(each, half) for each in operands))

    def _halving(self, _: Node, condition: str, x: str, y: str) -> str | None:
        b = self._b
        if b.types[x].dtype != "float":
            return None
        middle = b.add(*(b.multiply(each, filled(b, each, 0.5)) for each in (x, y)))
        return b.where(b.equal(x, y), middle, b.where(condition, x, y))

    def _masked_softmax(self, _: Node, x: str) -> str:
        b = self._b
        largest = b.max(b.stop_gradient(x), axes=(len(b.shape(x)) - 1,), keep=True)
        is_hidden, zero = b.equal(largest, filled(b, x, -math.inf)), filled(b, x, 0)
        return b.where(is_hidden, zero, b.softmax(b.where(is_hidden, zero, x)))

    def _take(self, node: Node, x: str, index: str) -> str:
        length = filled(self._b, index, self._b.shape(x)[node.attributes["axis"]])
        return self._b.take(x, self._from_end(index, length), **node.attributes)

    def _from_end(self, index: str, length: str) -> str:
        """An index that is outside either way stays as it is, for `lookups.py` to name."""
        b = self._b
        moved, zero = b.add(index, length), filled(b, index, 0)
        return b.where(b.less(index, zero), b.where(b.less(moved, zero), index, moved), index)

    def _first_tie(self, node: Node, x: str) -> str:
        """The ties are ranked by their row, where an earlier pass left that, and then by place."""
        b, (axis,) = self._b, node.attributes["axes"]
        shape, fixed = b.shape(x), b.stop_gradient(x)
        along = tuple(n if each == axis else 1 for each, n in enumerate(shape))
        ranks = b.cast(b.reshape(b.arange(length=shape[axis]), shape=along), dtype="float")
        if rows := self._rows.get(x):
            ranks = b.add(ranks, b.multiply(rows, filled(b, x, shape[axis])))
        is_less = b.less(fixed, b.max(fixed, **node.attributes))
        ranks = b.where(is_less, filled(b, x, math.inf), ranks)
        first = b.negative(b.max(b.negative(ranks), **node.attributes))
        y = b.sum(b.where(b.equal(ranks, first), x, filled(b, x, 0)), **node.attributes)
        # A NaN ties with nothing, and must not be lost.
        y = b.where(b.equal(largest := b.max(fixed, **node.attributes), largest), y, largest)
        if "first_row" in node.tags:
            self._rows[y] = first
        return y

    def _with_rows(self, node: Node, *xs: str) -> str:
        y = self._b.node(node.op, *xs, **node.attributes)
        if xs[0] in self._rows:
            self._rows[y] = self._b.node(node.op, *(self._rows[x] for x in xs), **node.attributes)
        return y


class _ExactIntegers:
    """Compute the original's integers as integers, since float32 holds only 24 bits of one."""

    def __init__(self) -> None:
        self._exact: dict[str, str] = {}
        """For each float that holds an integer, that integer."""
        self._constants: dict[str, np.ndarray] = {}

    def rule(self, builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        inputs = [names[value] for value in node.inputs]
        y = self._as_integer(builder, node, inputs)
        y = y or builder.node(node.op, *inputs, **node.attributes)
        if node.op == "constant":
            self._constants[y] = np.asarray(node.attributes["value"])
        elif node.op == "reshape" and inputs[0] in self._constants:
            self._constants[y] = self._constants[inputs[0]]
        elif node.op == "cast" and builder.types[inputs[0]].dtype == "int":
            self._exact[y] = inputs[0]
        return self._wrapped(builder, node, y)

    def _as_integer(self, builder: Builder, node: Node, inputs: list[str]) -> str | None:
        is_compared = node.op in _COMPARISONS and any(x in self._exact for x in inputs)
        is_whole = node.op == "cast" and node.attributes["dtype"] == "int"
        if not (is_compared or is_whole or ("integer" in node.tags and node.op in _OF_INTEGERS)):
            return None
        if node.op == "cast" and not is_whole:
            if node.attributes["dtype"] != "float":
                return None
            return self._as_float(builder, _cast(builder, inputs[0]))
        exact = [self._integer_of(builder, x) for x in inputs]
        if None in exact or exact == inputs:
            return None
        if is_whole:
            return exact[0]
        y = builder.node(node.op, *filter(None, exact), **node.attributes)
        return y if is_compared else self._as_float(builder, y)

    def _as_float(self, builder: Builder, x: str) -> str:
        self._exact[y := builder.cast(x, dtype="float")] = x
        return y

    def _integer_of(self, builder: Builder, x: str) -> str | None:
        shape, dtype = builder.types[x]
        if dtype != "float":
            return x
        values = self._constants.get(x)
        if values is not None and (abs(values) <= 2**53).all() and not (values % 1).any():
            return builder.constant(values.astype(np.int64).reshape(shape).tolist(), "int")
        return self._exact.get(x)

    def _wrapped(self, builder: Builder, node: Node, y: str) -> str:
        if not (types := {"bool", *WRAPPING}.intersection(node.tags)):
            return y
        whole = self._exact.get(y) or _cast(builder, y)
        if (narrow := types.pop()) == "bool":
            whole = _cast(builder, builder.cast(whole, dtype="bool"))
        else:
            least, count = (filled(builder, whole, each) for each in WRAPPING[narrow])
            whole = builder.add(builder.remainder(builder.subtract(whole, least), count), least)
        return self._as_float(builder, whole) if builder.types[y].dtype == "float" else whole


def _cast(builder: Builder, x: str) -> str:
    return x if builder.types[x].dtype == "int" else builder.cast(x, dtype="int")
