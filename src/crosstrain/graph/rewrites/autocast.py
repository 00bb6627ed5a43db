"""Mixed precision for a model with an import, as autocast has it.

Products and convolutions go to 16 bits. Sums, powers, exponentials and the original's own float32
sections stay in float32. Every other operation takes the widest type among its inputs.
"""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import NORMS, PRODUCTS, DType

_IN_FLOAT32 = {
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "power", "pow", "remainder"),
    *("erf", "sin", "cos", "asin", "acos", "atan", "sum", "mean", "softmax", "log_softmax"),
    *("batch_sum", "cross_entropy", "cumsum", "scatter_add", "scan", "lstm"),
}
_FOLLOWING_FIRST = ("bias_add", "dropout")
_FLOAT16 = np.finfo(np.float16)


def caster(dtype: DType) -> Callable[[Builder, str, DType], str]:
    """Make a function that casts floats to `dtype` or back, each only once."""

    @cache
    def typed(builder: Builder, value: str, wanted: DType) -> str:
        is_other = builder.types[value].dtype in {"float", dtype} - {wanted}
        return builder.cast(value, dtype=wanted) if is_other else value

    return typed


def autocast(graph: Graph, dtype: DType) -> Graph:
    weak, typed = _weakly_typed(graph), caster(dtype)

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | tuple[str, ...]:
        inputs = [names[value] for value in node.inputs]
        deciding = node.inputs[:1] if node.op in (*NORMS, *_FOLLOWING_FIRST) else node.inputs
        found = {builder.types[names[v]].dtype for v in deciding if v not in weak}
        is_narrow = _is_product(graph, node) or (dtype in found and "float" not in found)
        own = dtype if is_narrow and not _needs_float32(node) else "float"
        # A norm's parameters and attention's mask stay in float32.
        count = 1 if node.op in NORMS else 3 if node.op == "attention" else len(inputs)
        inner: DType = "float" if _overflows_inside(node) else own
        inputs = [typed(builder, x, inner if n < count else "float") for n, x in enumerate(inputs)]
        made = builder.node(node.op, *inputs, **node.attributes)
        return made if inner == own else typed(builder, made, own)

    return rewritten(graph, rule, lambda builder, value: builder.cast(value, dtype="float"))


def widened(graph: Graph, dtype: DType, lacks_kernel: Callable[[Node], bool]) -> Graph:
    """Compute some 16-bit nodes in float32, from the same inputs, and round what they give."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if graph.types[node.outputs[0]].dtype != dtype or not lacks_kernel(node):
            return None
        inputs = (builder.cast(names[value], dtype="float") for value in node.inputs)
        return builder.cast(builder.node(node.op, *inputs, **node.attributes), dtype=dtype)

    return rewritten(graph, rule)


def _is_product(graph: Graph, node: Node) -> bool:
    """An outer product, as of positions and frequencies, sums nothing and gains nothing."""
    if node.op not in ("linear", "matmul"):
        return node.op in PRODUCTS
    return graph.types[node.inputs[0]].shape[-2 if node.attributes.get("transpose_a") else -1] != 1


def _needs_float32(node: Node) -> bool:
    is_square = node.op == "multiply" and node.inputs[0] == node.inputs[1]
    pads_beyond = node.op == "pad" and not _fits(node.attributes.get("value", 0))
    return "float32" in node.tags or node.op in _IN_FLOAT32 or is_square or pads_beyond


def _overflows_inside(node: Node) -> bool:
    """Say whether a sum or a cube on the way may be too large, though the result is not."""
    return node.op == "global_avg_pool" or (node.op == "gelu" and node.attributes["approximate"])


def _weakly_typed(graph: Graph) -> set[str]:
    """Find the values that take the type of what they meet, as Python's numbers and booleans do."""
    found: set[str] = set()
    for node in graph.nodes:
        if node.op == "constant":
            values = np.asarray(node.attributes["value"])
            is_weak = _fits(values.item()) if values.size == 1 else not values.any()
        elif node.op == "cast":
            is_weak = graph.types[node.inputs[0]].dtype == "bool"
        else:
            is_weak = node.op in ("reshape", "transpose") and node.inputs[0] in found
        if is_weak:
            found.add(node.outputs[0])
    return found


def _fits(value: float) -> bool:
    """An epsilon would vanish in float16, and a mask's least value would become -inf."""
    size = abs(float(value))
    return size in (0, np.inf) or float(_FLOAT16.smallest_normal) <= size <= float(_FLOAT16.max)
