"""The operators that take the same arguments, and mean the same, in several frameworks."""

from collections.abc import Callable
from typing import Any

from crosstrain.graph import functions, windows
from crosstrain.importers.tracer import Tracer

Handler = Callable[..., Any]
_COLUMNS = ("torch", "keras", "paddle")
_SHARED: dict[tuple[str, str, str], Handler] = {
    ("", "Sub", "subtract"): lambda _, a, b: a - b,
    ("mul", "Mul", "multiply"): lambda _, a, b: a * b,
    ("", "RealDiv", "divide"): lambda _, a, b: a / b,
    ("reciprocal", "Reciprocal", ""): lambda _, x: 1 / x,
    ("square", "Square", "square"): lambda _, x: x * x,
    ("pow", "", "elementwise_pow"): functions.power,
    ("log1p", "Log1p", ""): functions.log1p,
    ("floor", "Floor", "floor"): functions.floor,
    ("mish", "", "mish"): functions.mish,
    ("eq", "Equal", "equal"): lambda t, a, b: t.elementwise("equal", a, b),
    ("ne", "NotEqual", "not_equal"): functions.not_equal,
    ("lt", "Less", "less_than"): lambda _, a, b: a < b,
    ("le", "LessEqual", "less_equal"): lambda _, a, b: a <= b,
    ("gt", "Greater", "greater_than"): lambda _, a, b: a > b,
    ("ge", "GreaterEqual", "greater_equal"): lambda _, a, b: a >= b,
    ("logical_and", "LogicalAnd", ""): lambda t, a, b: functions.logical(t, "multiply", a, b),
    ("logical_or", "LogicalOr", ""): lambda t, a, b: functions.logical(t, "add", a, b),
    ("logical_not", "LogicalNot", ""): lambda t, x: t.elementwise("equal", x, 0),
    ("where", "SelectV2", "where"): Tracer.where,
    ("bmm", "", "bmm"): functions.matmul,
    ("permute", "Transpose", ""): Tracer.transpose,
    ("flip", "ReverseV2", ""): windows.flip,
    ("roll", "Roll", ""): windows.roll,
    ("repeat", "Tile", ""): windows.tile,
}


def shared_operators(framework: str) -> dict[str, Handler]:
    column = _COLUMNS.index(framework)
    return {names[column]: from_inputs(each) for names, each in _SHARED.items() if names[column]}


def from_inputs(function: Handler) -> Handler:
    """Make the handler of an operator whose inputs are just the function's arguments."""
    return lambda t, _operator, *inputs: function(t, *inputs)


def primitive(op: str) -> Handler:
    return lambda t, _operator, x: t.apply(op, x)
