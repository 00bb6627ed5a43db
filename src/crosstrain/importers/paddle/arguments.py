"""Read the attributes and the constant inputs of Paddle's operators."""

from typing import Any

import numpy as np

from crosstrain.graph.operations import DType
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import dtype_named


def dtype_of(op: Any) -> DType:
    return dtype_named(op.result(0).dtype.name.lower())


def with_attributes(function: Handler, *keys: str) -> Handler:
    """Make a handler that passes the operator's inputs, and then these attributes."""
    return lambda t, op, *inputs: function(t, *inputs, *(op.attrs()[key] for key in keys))


def numbers(given: Any) -> list[Any]:
    values = given if isinstance(given, tuple) else [given]
    if not are_constant(*values):
        raise Unsupported("one of its sizes or options depends on the data")
    return [x for each in values for x in np.ravel(each).tolist()]


def number(given: Any) -> Any:
    return numbers(given)[0]


def are_constant(*xs: Any) -> bool:
    return not any(isinstance(x, Symbol) for x in xs)
