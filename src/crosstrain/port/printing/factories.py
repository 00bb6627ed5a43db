"""Say once what many layers share: their options, in a function, and the comments on those."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from crosstrain.port.syntax import comment, snake_case, statements, text_of, unique, walk
from crosstrain.port.targets.target import Target

Options = dict[str, ast.keyword]
"""Keywords, by their text."""
_FEWEST_CALLS, _FEWEST_SAVED = 3, 100
_LIBRARIES = ("layers", "nn", "nnx")
_NAMES = {"batch_normalization": "batch_norm", "layer_normalization": "layer_norm"}


def with_factories(tree: list[ast.stmt], taken: set[str], target: Target) -> list[ast.stmt]:
    """Give the functions that the tree's calls now go through."""
    calls = defaultdict[str, list[ast.Call]](list)
    for node in (each for top in tree for each in walk(top) if isinstance(each, ast.Call)):
        if (name := text_of(node.func)).partition(".")[0] in _LIBRARIES and name.count(".") == 1:
            calls[name].append(node)
    local = {e.id for top in tree for e in walk(top) if isinstance(e, ast.Name)}
    local |= {e.arg for top in tree for e in walk(top) if isinstance(e, ast.arg)}
    found = []
    for kind, everything in calls.items():
        shared, own = _most_shared({each: dict(_fixed(each, taken)) for each in everything})
        if (
            len(own) < _FEWEST_CALLS
            or len(own) * len("".join(shared)) < _FEWEST_SAVED
            or len("".join(shared)) < 25
        ):
            continue
        word = snake_case(
            kind.partition(".")[2]
            .replace("D", "d")
            .replace("dense", "Dense")
            .replace("dep", "Dep")
            .replace("dro", "Dro")
        )
        name = unique(_NAMES.get(word, word), taken | local)
        taken.add(name)
        template = (
            f"def {name}(*args: Any, **kwargs: Any) -> {kind}:\n return {kind}(*args, **kwargs)"
        )
        (function,) = statements(template)
        function.body[0].value.keywords[:0] = shared.values()  # type: ignore[attr-defined]
        found.append(function)
        for call in own:
            call.func = ast.Name(name)
            call.keywords = [each for each in call.keywords if text_of(each) not in shared]
    return found


def _most_shared(options: dict[ast.Call, Options]) -> tuple[Options, list[ast.Call]]:
    """Give the options that save the most text, and the calls that have them."""
    first = next(iter(options.values()))
    common = {k: x for k, x in first.items() if all(k in each for each in options.values())}
    ways = (
        (shared, [call for call, own in options.items() if own.keys() >= shared.keys()])
        for shared in (common, *options.values())
    )
    return max(ways, key=lambda way: len("".join(way[0])) * (len(way[1]) - 1))


def _fixed(call: ast.Call, known: set[str]) -> Iterator[tuple[str, ast.keyword]]:
    """Yield the keywords that read none of their function's variables."""
    for each in call.keywords:
        names = {node.id for node in walk(each) if isinstance(node, ast.Name)}
        if all(name in known or name[0].isdigit() for name in names) and "rngs" not in names:
            yield text_of(each), each


def with_notes(tree: list[ast.stmt], target: Target) -> None:
    """Put each of the target's comments ahead of the first statement that it is about."""
    said: set[str] = set()

    def noted(body: list[Any]) -> list[ast.stmt]:
        found = []
        for statement in body:
            if hasattr(statement, "body"):
                statement.body = noted(statement.body)
            else:
                notes = dict.fromkeys(filter(None, map(target.notes.get, _subjects(statement))))
                found += [comment(each) for each in notes if each not in said]
                said.update(notes)
            found.append(statement)
        return found

    noted(tree)


def _subjects(statement: ast.stmt) -> Iterator[str]:
    for call in (each for each in walk(statement) if isinstance(each, ast.Call)):
        yield (name := text_of(call.func))
        yield from (
            f"{name}({each.arg})" for each in call.keywords if text_of(each.value) != "'VALID'"
        )
