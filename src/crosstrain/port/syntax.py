"""Python's syntax trees, with holes for a program's values and for what instances may differ in.

A user's names and numbers only ever become nodes, and never a part of the text that is parsed.
"""

import ast
import copy
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any

from crosstrain.port.program import FLOAT32_MAX, Span, Value, leaves

REQUIRED: Any = object()
_STRUCTURAL = {"axis", "axes", "order", "equation", "keep", "keys", "dtype", "correction", "name"}
"""Instances that differ in one of these are different classes."""


class Operand(ast.expr):
    """A value, which gets its variable when its function is printed."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __deepcopy__(self, _: Any) -> "Operand":
        return self


class Setting(ast.expr):
    """A literal, which becomes an argument of its class if the instances differ in it."""

    def __init__(self, value: Any, role: str, default: Any = REQUIRED, family: str = "") -> None:
        self.value, self.role, self.default, self.family = value, role, default, family
        self.expression: ast.expr | None = None
        """What stands for it, in terms of its class's arguments."""

    def __deepcopy__(self, _: Any) -> "Setting":
        return self


_parsed = cache(lambda template: ast.parse(template).body)


def code(template: str, /, **parts: Any) -> Any:
    """Parse an expression, and put the parts in place of their names.

    In a call, `stride=stride or 1` is a keyword that is left out at its default of 1.
    """
    return statements(template, **parts)[0].value  # type: ignore[attr-defined]


def statements(template: str, /, **parts: Any) -> list[ast.stmt]:
    return [_Filler(parts).visit(each) for each in copy.deepcopy(_parsed(template))]


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return node_of(self._parts[node.id], node.id) if node.id in self._parts else node

    def visit_keyword(self, node: ast.keyword) -> Any:
        if not isinstance(node.value, ast.BoolOp):
            return self.generic_visit(node)
        own, default = self.visit(node.value.values[0]), ast.literal_eval(node.value.values[1])
        if isinstance(own, Setting):
            own.default = default
        elif ast.dump(own) == ast.dump(literal(default)):
            return None
        return ast.keyword(node.arg, own)

    def visit_Starred(self, node: ast.Starred) -> Any:
        inner = self.visit(node.value)
        return inner.elts if isinstance(inner, ast.Tuple) else ast.Starred(inner)


def node_of(x: Any, role: str) -> ast.expr:
    if isinstance(x, ast.expr):
        return x
    if isinstance(x, Value):
        return Operand(x)
    if isinstance(x, Span):
        roles = [
            name if isinstance(n, int) and n < -1 else "length" for name, n in x._asdict().items()
        ]
        return ast.Slice(
            *(None if n is None else node_of(n, e) for n, e in zip(x, roles, strict=True))
        )
    if isinstance(x, list):
        return ast.List([node_of(each, role) for each in x])
    has_parts = any(isinstance(each, Value | ast.expr) for each in leaves(x))
    if isinstance(x, tuple) and (has_parts or role in ("shape", "keys")):
        roles = [*["length"] * (len(x) - 1), "size"] if role == "shape" else [role] * len(x)
        return ast.Tuple(list(map(node_of, x, roles)))
    is_structural = role in _STRUCTURAL or (role in ("size", "length") and x in (-1, 0, 1))
    return literal(x) if is_structural else Setting(x, role)


def literal(x: Any) -> ast.expr:
    if isinstance(x, tuple | list):
        return (ast.Tuple if isinstance(x, tuple) else ast.List)(list(map(literal, x)))
    if type(x) in (int, float) and x < 0:
        return ast.UnaryOp(ast.USub(), literal(-x))
    return _number(x) if isinstance(x, float) else ast.Constant(x)


def _number(x: float) -> ast.expr:
    """Write a float as a person would: 1e-5, 1 / 255, 64**-0.5."""
    if not math.isfinite(x):
        return code("math.inf" if x > 0 else "math.nan")
    if math.isclose(x, FLOAT32_MAX, rel_tol=1e-7):
        return ast.Name("FLOAT32_MAX")  # Rounded up, it would overflow.
    texts = [f"{x:.6g}"]
    if 1e-6 < x < 1e6:
        texts += [f"1 / {round(1 / x) or 1}", f"1 / {1 / x:.4g}"]
        texts += (
            [f"{round(x**-2) or 1} ** -0.5", f"{round(x * x)} ** 0.5"] if 3e-3 < x < 300 else []
        )
        texts += ["(2 / math.pi) ** 0.5", "math.pi", "math.tau"]
    for text in texts:
        if math.isclose(eval(text, {"math": math}), x, rel_tol=1e-7):
            break
    else:
        text = f"{x:.9g}"
    if text != texts[0]:
        return ast.Name(text) if "-" in text and "e" not in text else code(text)
    text = f"{x:.5e}" if 0 < x <= 1e-3 or x >= 1e6 else repr(float(text))
    # A name is printed as it stands, where a constant would be printed as 1e-05.
    return ast.Name(re.sub(r"\.?0*e\+?(-?)0*(?=\d)", r"e\1", text))


def comment(text: str) -> ast.stmt:
    return ast.Expr(ast.Name(f"# {' '.join(text.split())}"))


def docstring(text: str) -> ast.stmt:
    return ast.Expr(ast.Constant(text))


def attribute(owner: ast.expr, path: Iterable[str]) -> ast.expr:
    for part in path:
        is_index = part.isdigit()
        owner = ast.Subscript(owner, literal(int(part))) if is_index else ast.Attribute(owner, part)
    return owner


def walk(node: Any) -> Iterator[Any]:
    """Yield every node, in the order of the text."""
    yield node
    for child in ast.iter_child_nodes(node):
        yield from walk(child)


def replaced(node: Any, function: Callable[[Any], Any]) -> Any:
    """Copy a tree, with `function` applied from the leaves up. It may give a list, or None."""
    if isinstance(node, list):
        parts = (replaced(each, function) for each in node)
        return [
            e for own in parts for e in (own if isinstance(own, list) else [own]) if e is not None
        ]
    if not isinstance(node, ast.AST):
        return node
    if node._fields:
        own = type(node).__new__(type(node))
        vars(own).update(vars(node) | {k: replaced(x, function) for k, x in ast.iter_fields(node)})
        node = own
    return function(node)


def outline(node: Any, numbers: dict[Value, int] | None = None) -> Any:
    """Give a tree without its settings' values, and with its operands numbered as they come."""
    numbers = {} if numbers is None else numbers
    if isinstance(node, Setting):
        return "setting"
    if isinstance(node, Operand):
        return numbers.setdefault(node.value, len(numbers)), "operand"
    if isinstance(node, list):
        return tuple(outline(each, numbers) for each in node)
    if not isinstance(node, ast.AST):
        return node
    fields = (x for name, x in ast.iter_fields(node) if name != "ctx")
    return type(node).__name__, *(outline(each, numbers) for each in fields)


def settings(node: Any) -> list[Setting]:
    return [each for each in walk(node) if isinstance(each, Setting)]


def operands(node: Any) -> list[Value]:
    return [each.value for each in walk(node) if isinstance(each, Operand)]


def text_of(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node))


def identifier(name: str, otherwise: str = "layer") -> str:
    """Keep as much of a name as Python allows."""
    # Python would normalise it too, and then the weights' names would not be the attributes'.
    own = "".join(c if f"a{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    own = name if name.isascii() and name.isidentifier() else re.sub("_+", "_", own).strip("_")
    # Inside a class, two leading underscores would be mangled.
    own = re.sub("^__+", "_", own)
    if not own.strip("_") or not own.isidentifier():
        own = f"{otherwise}_{own}".rstrip("_")
    return f"{own}_" if keyword.iskeyword(own) else own


def class_name(name: str, otherwise: str) -> str:
    """Keras names its scopes after classes, and allows only ASCII there."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    own = "".join(each[0].upper() + each[1:] for each in re.findall("[A-Za-z0-9]+", plain))
    own = name if re.fullmatch(r"_?[A-Z]\w*", name, re.ASCII) else own
    return own if own.isidentifier() and not keyword.iskeyword(own) else otherwise + own


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower().strip("_")


def unique(name: str, taken: Collection[str]) -> str:
    joint = "_" if name[-1].isdigit() else ""
    names = (f"{name}{joint}{n}" if n > 1 else name for n in range(1, len(taken) + 2))
    return next(each for each in names if each not in taken)
