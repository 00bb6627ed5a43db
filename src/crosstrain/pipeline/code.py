"""Digest the modules that a stage runs, without their comments, docstrings and layout."""

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from crosstrain.bundle import PACKAGE
from crosstrain.files import write_atomically

# These decide where a job runs and who watches, and never what it computes.
_NOT_DIGESTED = ("launch", "tracking")


@cache
def stage_modules(stage: str, backend: str | None = None) -> tuple[str, ...]:
    """List the modules that a stage starts from. A backend's are loaded by name."""
    own = {"timing": "timing.job", "health": "timing.health"}.get(stage, f"stages.{stage}")
    patterns = [f"backends/{backend}/*.py"] if backend else []
    patterns += ["importers/*/importer.py"] if stage in ("importing", "audit") else []
    files = sorted(file for pattern in patterns for file in PACKAGE.glob(pattern))
    return own, *(".".join(file.relative_to(PACKAGE).with_suffix("").parts) for file in files)


class Code:
    def __init__(self, memo_file: Path | None = None, package: Path = PACKAGE) -> None:
        """The memo maps a file's bytes to its digest and its imports, which saves parsing it."""
        self._package, self._memo_file = package, memo_file
        self._remembered: dict[str, tuple[str, list[str]]] = {}
        self._used: dict[str, tuple[str, list[str]]] = {}
        self._digests: dict[tuple[str, ...], str] = {}
        if memo_file:
            with suppress(OSError, ValueError):
                self._remembered = json.loads(memo_file.read_bytes())

    def digest(self, modules: tuple[str, ...]) -> str:
        """Digest these modules, named without `crosstrain.`, and all that they import from it."""
        if modules not in self._digests:
            text = json.dumps(sorted(self.closure(modules).items()))
            self._digests[modules] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._digests[modules]

    def closure(self, modules: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            is_new = module not in found and not module.startswith(_NOT_DIGESTED)
            if is_new and (path := self._file(module)):
                found[module], imports = self._read(path)
                waiting += [*imports, module.rpartition(".")[0]]
        return found

    def save(self) -> None:
        if self._memo_file and not self._used.keys() <= self._remembered.keys():
            write_atomically(self._memo_file, json.dumps(self._used))

    def _file(self, module: str) -> Path | None:
        """Return None for the top package, which holds just the version, or a name in a module."""
        # Where file names ignore case, an imported class could pass for a module.
        if not module or module != module.lower():
            return None
        base = self._package.joinpath(*module.split("."))
        return next(filter(Path.is_file, (base.with_suffix(".py"), base / "__init__.py")), None)

    def _read(self, path: Path) -> tuple[str, list[str]]:
        source = path.read_bytes()
        raw = hashlib.sha256(source).hexdigest()
        self._used[raw] = self._remembered.get(raw) or _parse(source)
        return self._used[raw]


@cache
def _parse(source: bytes) -> tuple[str, list[str]]:
    tree = ast.parse(source)
    return hashlib.sha256(ascii(_essence(tree)).encode()).hexdigest(), sorted(set(_imports(tree)))


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
        yield from (n.removeprefix("crosstrain.") for n in names if n.startswith("crosstrain."))


def _essence(node: Any) -> Any:
    """Dump a tree in the same way in each version of Python, so that collaborators agree."""
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):
        # Some releases of 3.12 put empty pieces into f-strings.
        return ["f", _essence([v for v in node.values if getattr(v, "value", None) != ""])]
    if isinstance(node, ast.AST):
        fields = ((name, _essence(value)) for name, value in ast.iter_fields(node))
        return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
