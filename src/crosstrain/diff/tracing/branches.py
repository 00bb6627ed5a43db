"""Note which way the user's code goes where it branches on the data."""

import ast
import linecache
import sys
from functools import cache
from types import FrameType
from typing import Any

from crosstrain.diff.tracing import lines
from crosstrain.importers.user_code import is_local

Ways = dict[str, list[bool]]
_Branch = ast.If | ast.While | ast.IfExp


def watch_branches(ways: Ways, truth: bool | None) -> None:
    """Call this when a tensor has become a Python value: `truth`, if that is a boolean."""
    frame = lines.model_frame()
    if not (frame and is_local(file := frame.f_code.co_filename)):
        return
    line, nodes = frame.f_lineno, _nodes(file)
    assigned = {
        name
        for each in nodes
        if isinstance(each, ast.Assign) and line in _lines(each)
        for target in each.targets
        for name in _names(target)
    }
    statements = []
    for each in nodes:
        if _is_cond(each) and line in _lines(each) and truth is not None:
            _note(ways, file, each, truth)
        if not isinstance(each, _Branch) or _is_guard(each):
            continue
        # Where both ways lie on the condition's own line, only the boolean tells them apart.
        if not isinstance(each, ast.IfExp) and each.body[0].lineno not in _lines(each.test):
            if line in _lines(each.test) or assigned & _names(each.test):
                statements.append(each)
        elif line in _lines(each.test) or assigned & _names(each.test):
            _note(ways, file, each, truth)
    if statements:
        _trace(frame, statements, ways)


def _trace(frame: FrameType, branches: list[ast.If | ast.While], ways: Ways) -> None:
    """A statement's way is told by the line that runs after its condition."""
    if watched := getattr(frame.f_trace, "branches", None):
        watched.update(branches)
        return
    watched, last = set(branches), frame.f_lineno

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last
        for each in watched:
            if last in _lines(each.test) and (
                event == "return" or frame.f_lineno not in _lines(each.test)
            ):
                _note(ways, frame.f_code.co_filename, each, frame.f_lineno in _lines(each.body[0]))
        last = frame.f_lineno
        return on_event

    # A frame's own function is called only while there is a global one.
    sys.settrace(sys.gettrace() or (lambda *_: None))
    vars(on_event)["branches"] = watched
    frame.f_trace = on_event


def _note(ways: Ways, file: str, node: Any, way: bool | None) -> None:
    seen = ways.setdefault(lines.named(file, node.lineno), [])
    if way is not None and way not in seen:
        seen.append(way)


def _is_guard(node: _Branch) -> bool:
    return isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)


def _is_cond(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "cond"


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


@cache
def _nodes(file: str) -> list[ast.AST]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    return [each for each in nodes if isinstance(each, _Branch | ast.Assign) or _is_cond(each)]
