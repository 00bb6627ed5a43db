"""Lists of layers, in which neighbours that are alike are made in a loop."""

import ast
from collections.abc import Sequence
from typing import Any

from crosstrain.port.source.idioms import tidy
from crosstrain.port.syntax import Setting, code, outline, replaced, settings, walk


class Run(ast.expr):
    """`count` members that are made alike. It is 0 for an instance that lacks them."""

    _fields = ("element", "count")

    def __init__(self, element: ast.expr, count: Any) -> None:
        self.element, self.count = element, count


class Runs(ast.expr):
    _fields = ("runs",)

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs


def runs_of(made: Sequence[ast.expr]) -> Runs:
    runs, start = [], 0
    while start < len(made):
        count = 1
        while start + count < len(made) and _steps(made[start : start + count + 1]) is not None:
            count += 1
        steps = _steps(made[start : start + count]) or {}
        if count == 2 and any(isinstance(each, int) for each in steps.values()):
            count, steps = 1, {}

        def stepped(node: Any, steps: dict[Setting, Any] = steps) -> Any:
            if not (isinstance(node, Setting) and node in steps):
                return node
            step = Setting(steps[node], f"{node.role}_step", family=f"{node.role}_step")
            return code(
                "start + step * i",
                start=Setting(node.value, node.role, family=node.family),
                step=step,
            )

        runs.append(Run(replaced(made[start], stepped), Setting(count, "depth")))
        start += count
    return Runs(runs)


def _steps(made: Sequence[ast.expr]) -> dict[Setting, Any] | None:
    """Give what each setting grows by from one to the next, or None if they are not alike so."""
    if outline(made[0]) != outline(made[-1]):
        return None
    found = {}
    for first, *others in zip(*map(settings, made), strict=True):
        values = [each.value for each in (first, *others)]
        if all(each == first.value for each in values):
            continue
        is_nested = any(isinstance(each, Runs) for each in walk(made[0]))
        if is_nested or not all(type(each) in (int, float) for each in values):
            return None
        step = (values[-1] - values[0]) / len(others)
        if any(abs(values[0] + n * step - each) > 1e-8 for n, each in enumerate(values)):
            return None
        found[first] = tidy(step) if any(isinstance(each, float) for each in values) else int(step)
    return found if len(found) < 2 or len(made) > 2 else None


def written_out(node: Any) -> Any:
    """Turn runs into Python, once their settings are. Apply it from the leaves up."""
    if (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Add)
        and ast.unparse(node.left) in ("0", "0.0")
    ):
        return node.right
    if isinstance(node, Runs):
        parts = [_part(each) for each in node.runs]
        is_lone = len(parts) == 1 and isinstance(parts[0], ast.Starred)
        return parts[0].value if is_lone else ast.List(parts)  # type: ignore[attr-defined]
    if isinstance(node, ast.Starred) and isinstance(node.value, ast.List):
        return node.value.elts
    return node


def _part(run: Run) -> ast.expr:
    if isinstance(run.count, ast.Constant) and run.count.value == 1:
        return run.element
    if getattr(run.count, "is_flag", False):
        return ast.Starred(code("[x] if flag else []", x=run.element, flag=run.count))
    counts = any(isinstance(each, ast.Name) and each.id == "i" for each in walk(run.element))
    template = f"[x for {'i' if counts else '_'} in range(count)]"
    return ast.Starred(code(template, x=run.element, count=run.count))
