"""Give each operation the layouts that a framework is quickest in, with few transpositions.

A transposition is put off for as long as the operations that follow do not care, so that most meet
their inverse and vanish. What is left of a parameter's is done once, when it is loaded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node, Parameter
from crosstrain.graph.operations import ELEMENTWISE, in_rank, order_of

Order = tuple[int, ...]
SLABS = "HWNC"
"""A node that a rewrite has put in this layout keeps it."""
_BY_CHANNEL = ("bias_add", "batch_norm", "batch_norm_training")
_BY_EXAMPLE = ("group_norm", "interpolate")
"""Kernels that take any order of the axes after the first."""
IN_ANY_LAYOUT = ELEMENTWISE.union(_BY_CHANNEL)
_POSITIONS = {"layout": 0, "kernel_layout": 1, "weight_layout": 1}
"""The input that each attribute describes."""


@dataclass(frozen=True)
class Layouts:
    layout: str = "NHWC"
    kernel_layout: str = "OIHW"
    weight_layout: str = "OI"


def in_layouts(graph: Graph, wanted: Layouts, held: Mapping[str, Parameter] | None = None) -> Graph:
    """With `held`, the parameters come as another lowering of the same model holds them."""
    # A transposition that nothing ends up reading is dropped with the other dead nodes.
    pending: dict[str, tuple[str, Order]] = {}
    reshaped: dict[str, str] = {}

    @cache
    def transposed(builder: Builder, x: str, order: Order) -> str:
        if x in pending:
            x, earlier = pending[x]
            return transposed(builder, x, tuple(earlier[axis] for axis in order))
        if list(order) == sorted(order):
            return x
        pending[y := builder.transpose(x, order=order)] = x, order
        return y

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...]:
        inputs, attributes = [names[value] for value in node.inputs], dict(node.attributes)
        if node.op == "transpose":
            return (transposed(builder, inputs[0], attributes["order"]),)
        if node.op == "reshape":
            x = reshaped.get(inputs[0], inputs[0])
            if builder.shape(x) == tuple(attributes["shape"]):
                return (x,)
            reshaped[y := builder.reshape(x, **attributes)] = x
            return (y,)
        back: Order | None = None
        for key in () if attributes.get("layout") == SLABS else _POSITIONS.keys() & attributes:
            old, at = attributes[key], _POSITIONS[key]
            new = in_rank(getattr(wanted, key), len(old))
            inputs[at], attributes[key] = transposed(builder, inputs[at], order_of(old, new)), new
            if key == "layout" and len(graph.types[node.outputs[0]].shape) == len(old):
                back = order_of(new, old)
        is_alike = node.op in ELEMENTWISE or node.op == "concat"
        maps = inputs[:1] if node.op in (*_BY_CHANNEL, *_BY_EXAMPLE) else inputs if is_alike else []
        is_turned = bool(maps) and maps[0] in pending
        if is_turned and node.op in _BY_EXAMPLE:
            is_turned = pending[maps[0]][1][0] == 0
        if is_turned and len({len(builder.shape(x)) for x in maps}) == 1:
            back = pending[maps[0]][1]
            inverse = tuple(map(back.index, range(len(back))))
            inputs[: len(maps)] = (transposed(builder, x, inverse) for x in maps)
            if "axis" in attributes:
                attributes["axis"] = back[attributes["axis"]]
            if "axes" in attributes:
                attributes["axes"] = tuple(back[axis] for axis in attributes["axes"])
        made = builder.node(node.op, *inputs, **attributes)
        first, *others = (made,) if isinstance(made, str) else made
        return (transposed(builder, first, back) if back else first), *others

    graph = graph if held is None else _on_parameters(graph, held)
    laid_out = rewritten(graph, rule)
    return _with_parameters_transposed(laid_out) if held is None else laid_out


def _on_parameters(graph: Graph, held: Mapping[str, Parameter]) -> Graph:
    builder, given = Builder(), {}
    for name in graph.parameters:
        given[name] = builder.declare(held[name])
        if order := held[name].order:
            given[name] = builder.transpose(name, order=tuple(map(order.index, range(len(order)))))
    names = builder.copy(graph, given=given)
    return builder.finish({label: names[value] for label, value in graph.outputs.items()})


def _with_parameters_transposed(graph: Graph) -> Graph:
    parameters, folded = dict(graph.parameters), {}
    for name, parameter in graph.parameters.items():
        if [node.op for node in graph.consumers[name]] == ["transpose"]:
            (node,) = graph.consumers[name]
            shape, folded[node.outputs[0]] = graph.types[node.outputs[0]].shape, name
            parameters[name] = replace(parameter, shape=shape, order=node.attributes["order"])
    return rewritten(
        replace(graph, parameters=parameters), lambda _, node, __: folded.get(node.outputs[0])
    )
