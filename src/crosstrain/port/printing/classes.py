"""Make one class of the modules that the source's one class made, wherever they are alike."""

import ast
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from crosstrain.port.printing.alignment import Instance, constructions, fits
from crosstrain.port.printing.arguments import ABSENT, Argument, Widths, arguments_of
from crosstrain.port.printing.modules import Module, Step
from crosstrain.port.printing.naming import TAKEN
from crosstrain.port.printing.runs import Run
from crosstrain.port.program import Value
from crosstrain.port.syntax import (
    REQUIRED,
    Setting,
    class_name,
    code,
    settings,
    snake_case,
    unique,
    walk,
)
from crosstrain.port.targets.target import Target


@dataclass
class Class:
    name: str
    module: Module
    arguments: list[Argument]
    made: dict[str, ast.expr]
    steps: list[Step]


def classes_of(model: Module, target: Target, taken: set[str]) -> list[Class]:
    """List the classes, each after those that it uses. `taken` are the file's other names."""
    names = {
        id(e.made): e.name
        for module in model.walk()
        for e in module.members
        if not module.is_sequence
    }
    waiting, found = list(model.walk()), list[Class]()
    widths = Widths(_residual_width(model))
    taken |= TAKEN | {root := unique(class_name(model.kind, "Net"), taken)}
    while waiting:
        kinds = defaultdict[str, list[Module]](list)
        for module in waiting:
            is_inline = module.is_sequence and module.is_anonymous
            own = names.get(id(module), "block").rstrip("0123456789_") or "block"
            own = own.removesuffix("s") if module.is_anonymous and own not in ("features",) else own
            kinds["" if is_inline else own if module.is_anonymous else module.kind].append(module)
        ready = {k: [e for e in own if all(x.made for x in e.children)] for k, own in kinds.items()}
        # A class waits for all its instances, unless one is inside another.
        whole = [kind for kind, own in ready.items() if own and (own == kinds[kind] or not kind)]
        kind = next(iter(whole or [kind for kind, own in ready.items() if own]))
        for group in _groups(ready[kind], target, bool(kind)):
            is_model = group[0].module is model
            name = root if is_model else unique(class_name(kind, "Block"), taken)
            taken.add(name)
            found.append(_class(name, group, is_model, widths, target))
        waiting = [each for each in waiting if each.made is None]
    return found


def _residual_width(model: Module) -> int | None:
    steps = (each for own in model.walk() for step in own.steps for each in (step, *step.body))
    sums = (e for e in steps if e.kind == "add" and [x.rank for x in e.inputs] == [3, 3])
    found = {e.result.shape[-1] for e in sums if all(x.shape == e.result.shape for x in e.inputs)}
    return width if len(found) == 1 and isinstance(width := found.pop(), int) else None


def _groups(modules: list[Module], target: Target, has_class: bool) -> list[list[Instance]]:
    """Each group starts with its template, which has all that the others have."""
    groups: list[list[Instance]] = []
    for own in sorted(
        (Instance(e, constructions(e, target)) for e in modules), key=lambda e: e.size, reverse=True
    ):
        if not has_class:
            own.module.made = code(target.sequence_form, items=own.made[""])
            continue
        for group in groups:
            if fits(group[0], own, {k: x for each in group for k, x in each.missing.items()}):
                group.append(own)
                break
        else:
            assert fits(own, own, {})
            groups.append([own])
    return groups


def _class(
    name: str, group: list[Instance], is_model: bool, widths: Widths, target: Target
) -> Class:
    template = group[0]
    made, steps = dict(template.made), list(template.module.steps)
    for place, step in enumerate(steps):
        if bypass := next((each.missing[step] for each in group if step in each.missing), None):
            steps[place] = _optional(step, bypass, made, group, target)
    trees = [
        *made.values(),
        *(e for step in steps for e in step.trees if not template.module.is_sequence),
    ]
    columns = {
        k: [e.values.get(k, ABSENT) for e in group] for tree in trees for k in settings(tree)
    }
    for run in (each for tree in trees for each in walk(tree) if isinstance(each, Run)):
        if set(columns[run.count]) - {ABSENT} == {0, 1}:
            columns[run.count] = [
                each if each is ABSENT else bool(each) for each in columns[run.count]
            ]
            run.count.role, run.count.family = f"has_{_word(run.element)}", "flag"
    nodes = [each for step in steps for each in walk(step.code)]
    picked = [each.value for each in nodes if isinstance(each, ast.Subscript)]
    picked += [each.iter for each in nodes if isinstance(each, ast.comprehension)]
    for own in {each.attr for each in picked if isinstance(each, ast.Attribute)} & made.keys():
        # The forward pass counts on this list's length, so the model cannot take another.
        for run in (each for each in walk(made[own]) if isinstance(each, Run) and is_model):
            run.count.role = "length"
    tables = (e.tensors[""] for e in template.module.members if "" in e.tensors)
    widths.literal.update(
        n for x in tables if x.start.kind == "values" for n in x.stored.shape[-1:]
    )
    arguments = arguments_of(columns, is_model, widths, target)
    for number, instance in enumerate(group):
        instance.module.made = _call(name, arguments, number, target)
    return Class(name, template.module, arguments, made, steps)


def _word(made: ast.expr) -> str:
    name = ast.unparse(made.func if isinstance(made, ast.Call) else made).rpartition(".")[2]
    word = snake_case(name.replace("LU", "lu")).partition("_")[0].rstrip("123d")
    return word if name.isidentifier() else "step"


def _optional(
    step: Step, bypass: Value, made: dict[str, ast.expr], group: list[Instance], target: Target
) -> Step:
    """Make a step that some instances lack depend on an argument."""
    member = step.member
    rate = (
        next((e for e in settings(made[member.name]) if e.role == "rate"), None) if member else None
    )
    if rate and step.kind == "dropout":
        for each in group:
            each.values.setdefault(rate, 0.0)
        rate.default = 0.0
        return step
    role = member.name if member else "residual" if step.kind == "add" else f"has_{step.kind}"
    flag = Setting(True, role.strip("_"), family="flag")
    for each in group:
        each.values[flag] = step not in each.missing
    is_plain = member and step.inputs == [bypass]
    if member:
        otherwise = code(target.identity if is_plain else "None")
        made[member.name] = ast.IfExp(flag, made[member.name], otherwise)
    return (
        step
        if is_plain
        else replace(
            step, code=code("x if flag else y", x=step.code, flag=flag, y=bypass), kind="optional"
        )
    )


def _call(name: str, arguments: list[Argument], number: int, target: Target) -> ast.expr:
    call: Any = ast.Call(ast.Name(name), [], [])
    for each in arguments:
        value = each.values[number]
        if value is ABSENT:
            # It lacks the layer that takes this, and the next one's width is then the true one.
            later = (e.values[number] for e in arguments if e.family == each.family)
            unused = next(e for e in (*later, *each.values) if e is not ABSENT)
            value = unused if each.default is REQUIRED else each.default
        role = (
            each.role
            if each.name != "width" and (each.is_positional or each.role == "heads")
            else each.name
        )
        role = (
            each.name
            if each.name in ("in_channels", "out_channels", "in_features", "out_features")
            else role
        )
        own = Setting(value, role, each.default, each.family)
        call.args.append(own) if each.is_positional else call.keywords.append(
            ast.keyword(each.name, own)
        )
    if target.takes_rngs:
        call.keywords.append(ast.keyword("rngs", ast.Name("rngs")))
    return call
