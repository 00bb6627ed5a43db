"""The operators that take the same arguments, and mean the same, in several frameworks."""

import math
from collections.abc import Callable
from typing import Any

from crosstrain.graph import functions, special, windows
from crosstrain.importers.tracer import Tracer

Handler = Callable[..., Any]
_SHARED: dict[str, Handler] = {
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "divide": lambda _, a, b: a / b,
    "reciprocal": lambda _, x: 1 / x,
    "square": lambda _, x: x * x,
    "power": functions.power,
    "log1p": functions.log1p,
    "expm1": functions.expm1,
    "log2": lambda t, x: t.apply("log", t.cast(x, "float")) / math.log(2),
    "log10": lambda t, x: t.apply("log", t.cast(x, "float")) / math.log(10),
    "tan": lambda t, x: t.apply("sin", x) / t.apply("cos", x),
    "sinh": lambda t, x: (functions.expm1(t, x) - functions.expm1(t, -x)) * 0.5,
    "cosh": lambda t, x: (t.apply("exp", x) + t.apply("exp", -x)) * 0.5,
    "asinh": special.asinh,
    "acosh": special.acosh,
    "atanh": special.atanh,
    "atan2": special.atan2,
    "isfinite": lambda t, x: t.apply("abs", x) < math.inf,
    "isinf": lambda t, x: t.apply("abs", x) >= math.inf,
    "dot": lambda t, a, b: t.reduce("sum", a * b, [-1], False),
    "floor": functions.floor,
    "ceil": lambda t, x: -functions.floor(t, -x),
    "mish": functions.mish,
    "equal": lambda t, a, b: t.elementwise("equal", a, b),
    "not_equal": functions.not_equal,
    "less": lambda _, a, b: a < b,
    "less_equal": lambda _, a, b: a <= b,
    "greater": lambda _, a, b: a > b,
    "greater_equal": lambda _, a, b: a >= b,
    "logical_and": lambda t, a, b: functions.logical(t, "multiply", a, b),
    "logical_or": lambda t, a, b: functions.logical(t, "add", a, b),
    "logical_not": lambda t, x: t.elementwise("equal", x, 0),
    "where": Tracer.where,
    "matmul": functions.matmul,
    "transpose": Tracer.transpose,
    "flip": windows.flip,
    "roll": windows.roll,
    "tile": windows.tile,
}
_USUAL = """
    reciprocal square log1p expm1 log2 log10 tan sinh cosh isfinite isinf dot floor ceil mish where
    asinh acosh atanh atan2 logical_and logical_or logical_not
"""
USUAL_NAMES = {name: name for name in _USUAL.split()}
"""The operators that PyTorch and Paddle both call as they are called here."""


def shared_operators(**names: str) -> dict[str, Handler]:
    """Make handlers from pairs of a framework's name for an operator and its name here."""
    return {theirs: from_inputs(_SHARED[ours]) for theirs, ours in names.items()}


def from_inputs(function: Handler) -> Handler:
    """Make the handler of an operator whose inputs are just the function's arguments."""
    return lambda t, _operator, *inputs: function(t, *inputs)


def registering(table: dict[str, Handler]) -> Callable[..., Callable[[Handler], Handler]]:
    """Make a decorator that enters a handler in the table, under each name that it is given."""

    def under(*names: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            table.update(dict.fromkeys(names, handler))
            return handler

        return register

    return under


def primitive(op: str) -> Handler:
    return lambda t, _operator, x: t.apply(op, x)
