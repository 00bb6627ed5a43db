"""Write steps that go through a list of members in turn as a loop, or a comprehension."""

import ast
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from crosstrain.port.printing.modules import Member, Own, Step
from crosstrain.port.program import Value
from crosstrain.port.syntax import (
    Operand,
    code,
    literal,
    operands,
    outline,
    replaced,
    settings,
    walk,
)

_LONGEST_BODY, _LONGEST_BRANCH = 40, 5


def with_comprehensions(steps: list[Step]) -> list[Step]:
    """Where each of a list's members makes one part of a join, write the parts as one."""
    uses = Counter(x for step in steps for x in operands(step.code))
    makers = {e.result: e for e in steps if isinstance(e.result, Value) and e.training is None}

    def branch(x: Value, depth: int = 0) -> list[Step]:
        """List the steps that only lead to this value, from the list's member on."""
        if x not in makers or uses[x] > 1 or depth > _LONGEST_BRANCH:
            return []
        before = [each for y in makers[x].inputs for each in branch(y, depth + 1)]
        return [*before, makers[x]] if _listed([*before, makers[x]]) else []

    gone = set[Step]()
    for join in (each for each in steps if each.kind in ("concat", "stack")):
        branches = [branch(x) for x in operands(join.code)]
        if not all(branches) or len(branches) < 2 or len(branches[0]) > _LONGEST_BRANCH:
            continue
        first, *others = (_key(each, number, None) for number, each in enumerate(branches))
        if len(members := _listed(branches[0])) > 1 or any(each != first for each in others):
            continue
        name, parts = ast.Name(_singular(members[0].name)), dict[Any, ast.expr]()
        parts[members[0]] = name
        for each in branches[0]:
            parts[each.result] = replaced(each.code, partial(_put, parts))
        loop = ast.comprehension(name, _part(steps, members[0], len(branches)), [], 0)
        join.code.args[0] = ast.ListComp(parts[branches[0][-1].result], [loop])  # type: ignore[attr-defined]
        gone.update(*branches)
    return [each for each in steps if each not in gone]


def _put(parts: dict[Any, ast.expr], node: Any) -> Any:
    if isinstance(node, Own | Operand):
        return parts.get(node.member if isinstance(node, Own) else node.value, node)
    return node


def with_loops(steps: list[Step]) -> list[Step]:
    found, start = [], 0
    while start < len(steps):
        periods = range(1, min(_LONGEST_BODY, (len(steps) - start) // 2) + 1)
        rounds = max((_rounds(steps, start, n) for n in periods), key=_length, default=[])
        is_worth_it = len(rounds) > 2 or (len(rounds) == 2 and _is_whole(steps, rounds))
        found.append(_loop(steps, rounds) if is_worth_it else steps[start])
        start += _length(rounds) if is_worth_it else 1
    return found


def _length(rounds: list[list[Step]]) -> int:
    return sum(map(len, rounds)) if len(rounds) > 1 else 0


def _listed(steps: list[Step]) -> list[Member]:
    members = (e.member for step in steps for e in walk(step.code) if isinstance(e, Own))
    return [each for each in dict.fromkeys(members) if each.index is not None]


def _is_whole(steps: list[Step], rounds: list[list[Step]]) -> bool:
    names = {each.name for each in _listed(rounds[0])}
    return len([e for e in _listed(steps) if e.name in names]) == len(names) * len(rounds)


def _key(steps: list[Step], number: int, carried: Value | None) -> Any:
    """Give what each round of a loop must share. What it takes from outside is kept as it is."""
    inner = {y for step in steps for y in step.outputs}

    def plain(node: Any) -> Any:
        if isinstance(node, Own):
            index = node.member.index
            return literal((node.member.name, None if index is None else index - number))
        is_outer = isinstance(node, Operand) and node.value not in inner
        return literal(0 if node.value is carried else id(node.value)) if is_outer else node

    trees = [replaced(tree, plain) for step in steps for tree in step.trees]
    values = [each.value for tree in trees for each in settings(tree)]
    return outline(trees), values, [step.training for step in steps]


def _rounds(steps: list[Step], start: int, period: int) -> list[list[Step]]:
    first, second = (steps[start + n * period :][:period] for n in (0, 1))
    pairs = zip(first, second, strict=True)
    if not isinstance(first[-1].result, Value) or any(a.kind != b.kind for a, b in pairs):
        return []
    if (
        first[-1].training is not None
        or first[-1].kind == "by_mode"
        or not any(each.member for each in first)
    ):
        return []
    read = [[x for step in own for x in step.inputs] for own in (first, second)]
    if first[-1].result not in read[1] or len(read[0]) != len(read[1]):
        return []
    rounds, carried = [first], read[0][read[1].index(first[-1].result)]
    # With no list to go through, it calls the same members again.
    step = int(bool(_listed(first)))
    key = _key(first, 0, carried)
    while len(own := steps[(end := start + len(rounds) * period) :][:period]) == period:
        made = {y for each in rounds[-1] for y in each.outputs}
        later = {x for each in steps[end + period :] for x in each.inputs}
        if made & later or _key(own, len(rounds) * step, rounds[-1][-1].result) != key:
            break
        rounds.append(own)
    inner = {y for each in rounds[-1][:-1] for y in each.outputs}
    later = {x for each in steps[start + len(rounds) * period :] for x in each.inputs}
    return [] if inner & later else rounds


def _loop(steps: list[Step], rounds: list[list[Step]]) -> Step:
    first, members = rounds[0], _listed(rounds[0])
    read = [[x for step in own for x in step.inputs] for own in rounds[:2]]
    start = read[0][read[1].index(first[-1].result)]
    inside = replace(start)
    variables = {each: Value((), "layer", _singular(each.name)) for each in members}

    def in_body(node: Any) -> Any:
        if isinstance(node, Own) and node.member in variables:
            return Operand(variables[node.member])
        return Operand(inside) if isinstance(node, Operand) and node.value is start else node

    lists = [_part(steps, each, len(rounds)) for each in members]
    if not lists:
        iterable = code("range(depth)", depth=len(rounds))
    else:
        iterable = lists[0] if len(lists) == 1 else code("zip(*x, strict=True)", x=tuple(lists))
    body = [replace(each, code=replaced(each.code, in_body)) for each in first]
    own = tuple(variables.values())
    return Step(
        iterable, rounds[-1][-1].result, "loop", body=body, variables=own, carried=(start, inside)
    )


def _part(steps: list[Step], first: Member, count: int) -> ast.expr:
    whole = ast.Attribute(ast.Name("self"), first.name)
    start, length = first.index or 0, sum(each.name == first.name for each in _listed(steps))
    if count == length:
        return whole
    stop = None if start + count == length else literal(start + count)
    return ast.Subscript(whole, ast.Slice(literal(start) if start else None, stop))


def _singular(name: str) -> str:
    word = name.strip("_").rpartition("_")[2]
    return (
        word.removesuffix("s")
        if word.endswith("s") and not word.endswith("ss") and len(word) > 2
        else "block"
        if word == name and len(word) < 3
        else word
    )
