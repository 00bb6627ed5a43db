"""Write a module's steps as statements, with few variables and telling names."""

import ast
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count, groupby
from typing import Any

from crosstrain.port.printing.modules import Step
from crosstrain.port.printing.naming import TAKEN
from crosstrain.port.program import MOVEMENTS, UNARY, Value
from crosstrain.port.syntax import (
    Operand,
    code,
    identifier,
    literal,
    node_of,
    operands,
    replaced,
    text_of,
    unique,
    walk,
)

_WIDEST, _MOST_CALLS = 72, 3
_HELD_TOGETHER = ("reference", "shape_of", "length", "size_as_float")
_ENDS_A_LINE = {*UNARY, "module", "optional", "dropout"} - {"cast", "negative", "logical_not"}
_STARTS_A_LINE = {"linear", "conv", "conv_transpose", "module", "recurrent", "max_pool", "avg_pool"}


def forward_body(
    steps: Sequence[Step], names: dict[Value, str], is_training: str, resolve: Callable[[Any], Any]
) -> list[ast.stmt]:
    """`names` are the arguments', and `resolve` writes a tree's settings."""
    own = _prepared(steps, resolve)
    return _Writer(names, code(is_training)).statements(_inlined(own), set())


def _prepared(steps: Sequence[Step], resolve: Callable[[Any], Any]) -> list[Step]:
    """Copy the steps, with a choice by mode as an assignment in each mode."""
    found = []
    for step in steps:
        own = replace(step, code=resolve(step.code), body=_prepared(step.body, resolve))
        if step.kind == "by_mode" and isinstance(own.code, ast.IfExp):
            found.append(replace(own, code=own.code.body, training=True))
            own = replace(own, code=own.code.orelse, training=False)
        found.append(own)
    return found


def _uses(steps: Sequence[Step]) -> Counter[Value]:
    trees = (each.code for step in steps for each in (step, *step.body))
    return Counter(chain(*map(operands, trees), (x for step in steps for x in step.carried[:1])))


def _width(tree: ast.expr) -> int:
    return len(
        text_of(
            replaced(tree, lambda e: ast.Name(e.value.hint or "x") if isinstance(e, Operand) else e)
        )
    )


def _with(tree: ast.expr, value: Value, inner: ast.expr) -> ast.expr:
    def put(node: Any) -> Any:
        # Flax reads a whole variable as `x[...]`, and a part of one without that.
        is_read = isinstance(node, ast.Subscript) and isinstance(node.value, ast.Subscript)
        if is_read and getattr(node.value.slice, "value", None) is ...:
            return ast.Subscript(node.value.value, node.slice)
        return inner if isinstance(node, Operand) and node.value is value else node

    return replaced(tree, put)


def _inlined(steps: Sequence[Step]) -> list[Step]:
    """Write a value that is read once where it is read, while the line stays short."""
    uses, found, makers = _uses(steps), dict[Step, None](), dict[Value, Step]()
    for step in steps:
        if step.kind == "shape":
            read = [(axis, y) for axis, y in enumerate(step.result) if uses[y]]
            if not read:
                continue
            if len(read) == 1:
                step.code, step.result = ast.Subscript(step.code, literal(read[0][0])), read[0][1]
        step.body = _inlined(step.body)
        for x in operands(step.code) if not step.body else ():
            if (maker := makers.get(x)) and _may_inline(maker, step, uses[x]):
                joined = _with(step.code, x, maker.code)
                calls = sum(isinstance(each, ast.Call) for each in walk(joined))
                is_short = _width(joined) <= _WIDEST and calls <= _MOST_CALLS
                if is_short or maker.kind == "reference" or isinstance(step.code, Operand):
                    step.code = joined
                    if step.kind in MOVEMENTS and maker.kind not in (*MOVEMENTS, *_HELD_TOGETHER):
                        step.kind = "expression"
                    found.pop(maker, None) if uses[x] == 1 or maker.kind == "reference" else None
        for inner in step.body:
            for x in (
                x for x in operands(inner.code) if x in makers and makers[x].kind == "reference"
            ):
                inner.code = _with(inner.code, x, makers[x].code)
                found.pop(makers[x], None)
        found[step] = None
        if step.kind == "assign":
            makers = {x: each for x, each in makers.items() if each.kind == "reference"}
        elif isinstance(step.result, Value) and not step.body:
            makers[step.result] = step
    needed = {x for step in found for x in step.carried[:1]}
    return [*(makers[x] for x in needed if x in makers and makers[x] not in found), *found]


def _may_inline(maker: Step, reader: Step, uses: int) -> bool:
    if maker.kind == "reference":
        return True
    if uses > 1 or maker.training != reader.training or maker.kind == "by_mode":
        return False
    if maker.kind in _HELD_TOGETHER or maker.kind == "shape":
        return True
    if reader.kind == "return":
        return maker.kind != "optional" or isinstance(reader.code, Operand)
    # A value that is only moved keeps its name.
    is_moved = reader.kind in MOVEMENTS and reader.result.hint == maker.result.hint
    is_named = maker.result.hint and not is_moved
    return (
        not is_named
        and not (maker.kind in _ENDS_A_LINE and reader.kind in _STARTS_A_LINE)
        and maker.kind != "optional"
    )


class _Writer:
    def __init__(self, names: dict[Value, str], is_training: ast.expr) -> None:
        self._names, self._is_training = dict(names), is_training

    def statements(self, steps: Sequence[Step], kept: set[Value], last: str = "") -> list[ast.stmt]:
        """`kept` are read after these steps, and `last` is the name that their result must have."""
        found: list[tuple[bool | None, ast.stmt]] = []
        for place, step in enumerate(steps):
            # What only the other mode reads is not written over, since that mode skips this.
            later = (e for e in steps[place + 1 :] if {e.training, step.training} != {True, False})
            live = kept | {x for each in later for x in each.inputs}
            if step.body:
                found += ((None, each) for each in self._loop(step, live))
                continue
            tree = self._written(step.code)
            if isinstance(tree, ast.Tuple):
                tree = ast.Name(", ".join(map(text_of, tree.elts)))  # Without its brackets.
            if step.result is None:
                found.append(
                    (step.training, (ast.Return if step.kind == "return" else ast.Expr)(tree))
                )
                continue
            twins = [e for e in steps[place + 1 : place + 2] if e.result is step.result]
            for y in (y for y in step.outputs if y not in self._names):
                name = self._name(y, next(iter(twins), step), live) if y in live else "_"
                self._names[y] = last if last and step is steps[-1] else name
            target = self._written(node_of(step.result, "name"))
            if text_of(target) != text_of(tree):
                found.append((step.training, ast.Assign([_without_unread(target)], tree)))
        return self._by_mode(found)

    def _written(self, tree: ast.expr) -> Any:
        return replaced(
            tree, lambda e: ast.Name(self._names[e.value]) if isinstance(e, Operand) else e
        )

    def _name(self, y: Value, step: Step, live: set[Value]) -> str:
        taken = TAKEN | {self._names[x] for x in live if x in self._names and x is not y}
        if y.hint:
            return unique(identifier(y.hint, "x"), taken)
        is_moved = step.kind in MOVEMENTS
        freed = [
            self._names[x]
            for x in step.inputs
            if x.dtype == y.dtype
            and (is_moved or self._names[x] in "xyz" or not (x.hint or x.dtype == "float"))
        ]
        usual = {"bool": ["mask"], "int": ["index"], "size": ["size"]}.get(y.dtype, ["x", "y", "z"])
        own = (
            step.member.name.strip("_") if step.member and step.member.index is None else step.kind
        )
        numbered = (f"{usual[0]}{n}" for n in count(2))
        options = chain(
            sorted(freed, key=lambda e: e != "x"), usual, [own] if step.member else [], numbered
        )
        return next(each for each in options if each not in taken)

    def _loop(self, step: Step, live: set[Value]) -> list[ast.stmt]:
        (start, inside), found = step.carried, list[ast.stmt]()
        kept = live | {x for each in step.body for x in each.inputs if x in self._names}
        kept.discard(step.result)
        name = self._names[start] if start not in kept else self._name(inside, step, kept)
        if name != self._names[start]:
            found.append(ast.Assign([ast.Name(name)], ast.Name(self._names[start])))
        self._names[inside] = self._names[step.result] = name
        for variable in step.variables:
            self._names[variable] = self._name(variable, step, {*kept, inside, *step.variables})
        names = [ast.Name(self._names[each]) for each in step.variables] or [ast.Name("_")]
        body = self.statements(step.body, kept, name)
        target = names[0] if len(names) == 1 else ast.Tuple([*names])
        return [*found, ast.For(target, self._written(step.code), body, [])]

    def _by_mode(self, found: list[tuple[bool | None, ast.stmt]]) -> list[ast.stmt]:
        own: list[ast.stmt] = []
        for training, group in groupby(found, lambda each: each[0]):
            body, earlier = [each for _, each in group], own[-1] if own else None
            if training is None:
                own += body
            elif training:
                own.append(ast.If(self._is_training, body, []))
            elif not isinstance(earlier, ast.If):
                own.append(ast.If(_negated(self._is_training), body, []))
            elif isinstance(earlier.body[-1], ast.Return):
                own += body
            else:
                earlier.orelse = body
        return own


def _negated(test: ast.expr) -> ast.expr:
    return test.operand if isinstance(test, ast.UnaryOp) else ast.UnaryOp(ast.Not(), test)


def _without_unread(target: ast.expr) -> ast.expr:
    def short(node: Any) -> Any:
        is_unread = isinstance(node, ast.Tuple) and all(text_of(each) == "_" for each in node.elts)
        return ast.Name("_") if is_unread else node

    return replaced(target, short)
