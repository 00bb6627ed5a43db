"""The code that is printed as it stands, and the imports that a file needs."""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from crosstrain.port.targets.target import Target

_FOLDER = Path(__file__).parents[1] / "targets" / "snippets"


@cache
def _file(name: str) -> tuple[dict[str, str], dict[str, str]]:
    """Give the text of each definition, and the line that imports each other name."""
    text = (_FOLDER / f"{name}.py").read_text(encoding="utf-8")
    lines, definitions, imports = text.splitlines(), {}, {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            own = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            definitions[own] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                one = (
                    ast.Import([alias])
                    if isinstance(node, ast.Import)
                    else ast.ImportFrom(node.module, [alias], 0)
                )
                imports[alias.asname or alias.name] = ast.unparse(one)
    return definitions, imports


def _library(target: Target, *further: str) -> tuple[dict[str, str], dict[str, str]]:
    files = [_file(each) for each in ("shared", f"for_{target.name}", *further)]
    definitions, imports = ({k: x for each in files for k, x in each[n].items()} for n in (0, 1))
    return definitions, target.imports | imports


def snippet_names(target: Target) -> set[str]:
    return {name for table in _library(target) for name in table}


def _names(text: str) -> set[str]:
    """List the global names that some code reads."""
    found = set()
    for top in ast.parse(text).body:
        names = [each for each in ast.walk(top) if isinstance(each, ast.Name)]
        local = {each.arg for each in ast.walk(top) if isinstance(each, ast.arg)}
        local |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
        found |= {each.id for each in names} - local
    return found


def module_text(docstring: str, parts: Iterable[str], target: Target, *further: str) -> str:
    """Put the imports and the snippets that this code needs ahead of it."""
    definitions, imports = _library(target, *further)
    body = "\n\n\n".join(parts)
    needed, waiting = set[str](), list(_names(body))
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += _names(definitions.get(name, ""))
    lines = [line for name, line in imports.items() if name in needed]
    snippets = [text for name, text in definitions.items() if name in needed]
    head = ast.unparse(ast.Module([ast.Expr(ast.Constant(docstring))], []))
    return "\n\n".join([head, "\n".join(lines), *snippets, body]) + "\n"
