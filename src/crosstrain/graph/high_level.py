"""Operations as a user writes them, such as a group norm, which stay whole until a backend runs.

Each is one function of this package, which writes its default form in simpler operations. Its
results' types follow from that.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import OUTPUTS, Graph, Input, Node
from crosstrain.graph.operations import HIGH_LEVEL, HighLevel, Type
from crosstrain.graph.symbols import Symbol, Unsupported, Writer, idiom

Form = TypeVar("Form", bound=Callable[..., Symbol | list[Symbol]])
Keeps = Callable[[Node, Graph], bool]
"""A test of whether a high-level node is to stay whole, since a backend has a kernel for it."""


def operation(
    form: Form, *, is_product: bool = False, flops: Callable[..., int] | None = None
) -> Form:
    """Declare an operation. Its arguments that are values become its node's `operands`."""
    signature, op = inspect.signature(form), form.__name__

    def default_form(*types: Type, **attributes: Any) -> Graph:
        builder = Builder()
        given = [builder.declare(Input(str(n), *each, "features")) for n, each in enumerate(types)]
        made = write(builder, given, **attributes)
        several = {} if isinstance(made, str) else {str(n): each for n, each in enumerate(made)}
        return builder.finish(several or {OUTPUTS: made})

    def write(builder: Builder, inputs: list[str], operands: list[str], **attributes: Any) -> Any:
        t = Writer(builder, (length for name in inputs for length in builder.shape(name)))
        values = {name: Symbol(t, value) for name, value in zip(operands, inputs, strict=True)}
        t.input = min(values.values(), key=lambda x: min(builder.shape(x.name), default=0) >= 0)
        made = form(t, **values, **{name: _loaded(e) for name, e in attributes.items()})
        return made.name if isinstance(made, Symbol) else tuple(each.name for each in made)

    def result(*types: Type, **attributes: Any) -> Type | list[Type]:
        graph = default_form(*types, **attributes)
        found = [graph.types[each] for each in graph.outputs.values()]
        return found[0] if OUTPUTS in graph.outputs else found

    @wraps(form)
    def call(t: Writer, *given: Any, **named: Any) -> Any:
        (bound := signature.bind(t, *given, **named)).apply_defaults()
        _, *arguments = bound.arguments.items()
        values = {name: each for name, each in arguments if isinstance(each, Symbol)}
        # An attribute cannot have a length that follows the batch's size.
        lengths = (n for _, each in arguments if isinstance(each, np.ndarray) for n in each.shape)
        if not (t.keeps_operations and values) or any(n % t.batch == 0 for n in lengths):
            return form(t, *given, **named)
        attributes = {name: _stored(each) for name, each in arguments if name not in values}
        try:
            return t.apply(op, *values.values(), operands=tuple(values), **attributes)
        except Unsupported:
            if not t.may_cross:
                raise
        # A default form never works across the batch, so such a use is written out at once.
        return form(t, *given, **named)

    HIGH_LEVEL[op] = HighLevel(write, default_form, result, is_product, flops)
    return cast(Form, idiom(call))


def product(form: Form) -> Form:
    """Declare an operation that mixed precision treats as a convolution or a matrix product."""
    return operation(form, is_product=True)


def in_default_forms(graph: Graph, keeps: Keeps | None = None) -> Graph:
    """Write out the high-level operations, but for those that a backend has kernels for."""
    if not any(graph.of_op(*HIGH_LEVEL)):
        return graph

    def rule(
        builder: Builder, node: Node, names: Mapping[str, str]
    ) -> str | tuple[str, ...] | None:
        if node.op not in HIGH_LEVEL or (keeps and keeps(node, graph)):
            return None
        inputs = [names[value] for value in node.inputs]
        return HIGH_LEVEL[node.op].write(builder, inputs, **node.attributes)

    return replace(rewritten(graph, rule), imports=graph.imports)


def _stored(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        return {"array": _stored(value.tolist())}
    if isinstance(value, list | tuple | range):
        return tuple(map(_stored, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _loaded(value: Any) -> Any:
    return np.array(value["array"]) if isinstance(value, dict) else value
