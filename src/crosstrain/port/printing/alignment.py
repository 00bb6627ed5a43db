"""Hold one module to another, to see whether one class can make both."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from crosstrain.port.printing.modules import Module, Step
from crosstrain.port.printing.runs import Runs, runs_of
from crosstrain.port.program import Value
from crosstrain.port.syntax import Setting, code, outline, settings
from crosstrain.port.targets.target import Target

_MOST_MISSING = 4
Values = dict[Setting, Any]


def constructions(module: Module, target: Target) -> dict[str, ast.expr]:
    """Give what makes each attribute. A sequence has one, with no name, for all its members."""
    found = defaultdict[str, list[ast.expr]](list)
    for member in module.members:
        made = member.made.made if isinstance(member.made, Module) else member.made
        assert made
        found["" if module.is_sequence else member.name].append(made)
    if module.is_sequence:
        return {"": runs_of(found[""])}
    lists = {each.name for each in module.members if each.index is not None}
    return {
        name: code(target.list_form, items=runs_of(own)) if name in lists else own[0]
        for name, own in found.items()
    }


@dataclass
class Instance:
    module: Module
    made: dict[str, ast.expr]
    values: Values = field(default_factory=dict)
    """Its own value for each of the template's settings that it has."""
    missing: dict[Step, Value] = field(default_factory=dict)
    """The template's steps that it lacks, each with the input that goes on in its place."""

    @property
    def size(self) -> tuple[int, int]:
        steps = 0 if self.module.is_sequence else len(self.module.steps)
        return steps, sum(len(settings(each)) for each in self.made.values())


def fits(template: Instance, own: Instance, bypasses: dict[Step, Value]) -> bool:
    """If it does, fill in the instance. `bypasses` are those that other instances have chosen."""
    ours, theirs = own.module, template.module
    if ours.is_sequence != theirs.is_sequence or len(ours.inputs) != len(theirs.inputs):
        return False
    values: Values = {}
    for name, made in own.made.items():
        if name not in template.made or (found := _values(template.made[name], made)) is None:
            return False
        values |= found
    pairs: Any = []
    if not ours.is_sequence:
        same = dict(zip(theirs.inputs, ours.inputs, strict=True))
        spare = len(theirs.steps) - len(ours.steps)
        is_near = 0 <= spare <= min(_MOST_MISSING, len(ours.steps))
        pairs = next(_paired(theirs.steps, ours.steps, same, bypasses), None) if is_near else None
    if pairs is None:
        return False
    missing = {step: other for step, other in pairs if isinstance(other, Value)}
    lacking = {step.member.name for step in missing if step.member}
    if template.made.keys() - own.made.keys() != lacking:
        return False
    for step, other in pairs:
        for a, b in zip(step.trees, other.trees, strict=True) if step not in missing else ():
            values |= _values(a, b) or {}
    own.values, own.missing = values, missing
    return True


def _paired(
    template: list[Step], steps: list[Step], same: dict[Value, Value], bypasses: dict[Step, Value]
) -> Iterator[list[tuple[Step, Step | Value]]]:
    """Yield the ways to pair each step with the instance's, or to go round it."""
    pairs: list[tuple[Step, Step | Value]] = []
    same, left = dict(same), iter(range(len(steps) + 1))
    at = next(left)
    for place, step in enumerate(template):
        own = steps[at] if at < len(steps) else None
        given = [same.get(x) for x in step.inputs]
        is_same = own is not None and own.inputs == given and own.outline == step.outline
        may_skip = len(template) - place > len(steps) - at and isinstance(step.result, Value)
        if may_skip and not step.body and not (step.member and step.member.index is not None):
            for x in [bypasses[step]] if step in bypasses else step.inputs:
                if x in same and x.dtype == step.result.dtype:
                    rest = _paired(
                        template[place + 1 :], steps[at:], same | {step.result: same[x]}, bypasses
                    )
                    skipped = ([*pairs, (step, x), *each] for each in rest)
                    if not is_same:
                        yield from skipped
        if not (own and is_same):
            return
        pairs.append((step, own))
        same.update(zip(step.outputs, own.outputs, strict=True))
        at = next(left)
    if at == len(steps):
        yield pairs


def _values(template: Any, own: Any) -> Values | None:
    """Give the instance's value for each setting of a tree, or None if the trees differ in more."""
    if isinstance(template, Setting):
        return {template: own.value} if isinstance(own, Setting) else None
    if isinstance(template, Runs) and isinstance(own, Runs):
        return _run_values(template, own)
    if isinstance(template, list) and isinstance(own, list) and len(template) == len(own):
        parts = [_values(a, b) for a, b in zip(template, own, strict=True)]
    elif type(template) is type(own) and isinstance(own, ast.AST) and own._fields:
        names = (name for name in own._fields if name != "ctx")
        parts = [_values(getattr(template, name, None), getattr(own, name, None)) for name in names]
    else:
        return {} if outline(template) == outline(own) else None
    return None if None in parts else {k: x for part in parts for k, x in (part or {}).items()}


def _run_values(template: Runs, own: Runs) -> Values | None:
    """An instance may lack some of the template's runs. Take the way that differs least."""
    if not 0 <= len(template.runs) - len(own.runs) <= min(_MOST_MISSING // 2, len(own.runs)):
        return None
    ways = []
    for kept in combinations(template.runs, len(own.runs)):
        if (found := _values(list(kept), own.runs)) is not None:
            ways.append({each.count: 0 for each in template.runs} | found)
    return min(ways, key=lambda way: sum(k.value != x for k, x in way.items()), default=None)
