"""Tell from its imports which framework the code that a `call` names is written for."""

import ast
from collections.abc import Iterator
from pathlib import Path

from crosstrain.errors import CrosstrainError

LIBRARIES = {
    "torch": "torchvision timm transformers lightning pytorch_lightning diffusers",
    "keras": "tensorflow keras_hub tensorflow_datasets",
    "paddle": "paddlenlp ppcls",
    "flax": "jax optax",
}
_FRAMEWORK_OF = {name: own for own, names in LIBRARIES.items() for name in (own, *names.split())}


def frameworks_of(call: str, *, whole_files: bool = False) -> set[str]:
    """The nearest imports tell: those of the file, or else of the user's files that it imports."""
    levels = imports_of(call, whole_files=whole_files)
    found = ({_FRAMEWORK_OF[name] for name in level & _FRAMEWORK_OF.keys()} for level in levels)
    return next(filter(None, found), set())


def imports_of(call: str, *, whole_files: bool = False) -> Iterator[set[str]]:
    """Yield the packages that the call's file imports, then those of its local modules, and so on.

    Without `whole_files`, imports inside other definitions than the call's are left out.
    """
    module, _, name = call.rpartition(":")
    if module.endswith(".py"):
        files = list(filter(Path.is_file, [Path(module)]))
    elif not (files := list(_local_files(Path(), module))):
        yield {module.partition(".")[0]}
    seen, only = set[Path](), None if whole_files else name.partition(".")[0]
    while files:
        seen.update(files)
        imports = [(file, each) for file in files for each in _imports(file, only)]
        places = [(folder, each) for file, each in imports for folder in (file.parent, Path())]
        local = {each: list(_local_files(*each)) for each in places}
        own = {each.partition(".")[0] for (_, each), found in local.items() if found}
        yield {each.partition(".")[0] for _, each in imports} - own
        files = [file for found in local.values() for file in found if file not in seen]


def _imports(file: Path, only: str | None) -> Iterator[str]:
    try:
        body = ast.parse(file.read_bytes(), str(file)).body
    except (SyntaxError, ValueError) as error:
        raise CrosstrainError(f"{file}: it is not valid Python: {error}") from None
    own = (each for each in body if not only or getattr(each, "name", only) == only)
    for node in (node for each in own for node in ast.walk(each)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names)


def _local_files(folder: Path, module: str) -> Iterator[Path]:
    path = folder.joinpath(*module.split("."))
    return filter(Path.is_file, (Path(f"{path}.py"), path / "__init__.py"))
