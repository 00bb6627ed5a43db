"""Load the user's modules and call their `call`, as a new process would each time."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.importers.user_code import is_local
from crosstrain.models.layers.imported import Called

kept: set[str] = set()
"""The names of the user's modules that failed to run a second time, and so stay loaded."""
_files: dict[str, Path] = {}


class Generators(NamedTuple):
    """Python's and NumPy's global generators, and a framework's."""

    seed_own: Callable[[int], object]
    own_state: Callable[[], object] = lambda: None

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self.seed_own(seed)

    def state(self) -> object:
        return host_random_state(), self.own_state()


def host_random_state() -> str:
    return repr((random.getstate(), [np.ravel(each).tolist() for each in np.random.get_state()]))


def call(layer: Called, args: dict[str, Any], seed: int, generators: Generators) -> Any:
    """Run the user's modules again, and then make the model from the run's seed.

    The modules run under the seed 0, so that all runs share what they draw, and a seed that they
    set has no effect on the model.
    """
    for module_seed in (0, seed):
        generators.seed(module_seed)
        before = generators.state()
        function = named(str(layer.call))
        modules_drew = generators.state() != before
        generators.seed(seed)
        before = generators.state()
        model = function(**args)
        # If only its file drew, the model was made at the top of that, which then needs the seed.
        if not (seed and modules_drew and generators.state() == before):
            break
    return model


def local_modules() -> dict[str, ModuleType]:
    """List the modules that the user's code has imported, and that no package installed."""
    earlier = _modules_at_first_call()
    new = ((name, each) for name, each in list(sys.modules.items()) if name not in earlier)
    files = ((name, each, getattr(each, "__dict__", {}).get("__file__")) for name, each in new)
    return {
        name: each
        for name, each, file in files
        if isinstance(file, str) and is_local(file) and Path(file).is_file()
    }


def local_files() -> list[Path]:
    return sorted({Path(os.path.relpath(str(e.__file__))) for e in local_modules().values()})


@cache
def _modules_at_first_call() -> frozenset[str]:
    return frozenset(sys.modules)


def named(call: str, *, afresh: bool = True) -> Any:
    """Find what FILE.py:NAME or module:NAME names. `afresh` runs the user's modules again."""
    source, _, name = call.rpartition(":")
    _modules_at_first_call()
    # The user's folders are left without bytecode.
    sys.dont_write_bytecode = True
    found = _reloaded(source) if afresh else _imported(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise CrosstrainError(f'call: {source} has no "{name}"; {suggest(part, public)}')
        found = getattr(found, part)
    return found


def _reloaded(source: str) -> ModuleType:
    """Import anew all that the user's code has imported, so that its globals start afresh."""
    old = {n: e for n, e in local_modules().items() if str(e.__file__).endswith(".py")}
    if kept or not old:
        return _imported(source)
    for name in old:
        del sys.modules[name]
    try:
        module = _imported(source)
        # One that `call` itself imports would otherwise run after the seed is set.
        for name in old:
            with suppress(ModuleNotFoundError):
                importlib.import_module(name)
    except Exception:  # Some modules cannot run twice, as when they register a name.
        sys.modules.update(old)
        module = _imported(source)
        kept.update(old)
    return module


def _imported(source: str) -> ModuleType:
    if not source.endswith(".py"):
        _search(Path.cwd())
        return importlib.import_module(source)
    file = Path(os.path.abspath(source))  # noqa: PTH100 (`resolve` would follow links)
    # A file's neighbours can be imported, as when Python runs it.
    _search(file.parent)
    if not (top := _top_package(file)):
        return _loaded(file, file)
    _search(top.parent)
    package = _loaded(top, top / "__init__.py").__name__
    return importlib.import_module(
        ".".join([package, *file.relative_to(top).with_suffix("").parts])
    )


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _top_package(file: Path) -> Path | None:
    """Find the outermost folder of the package that a file with relative imports is in."""
    nodes = ast.walk(ast.parse(file.read_bytes(), str(file)))
    if not (level := max((e.level for e in nodes if isinstance(e, ast.ImportFrom)), default=0)):
        return None
    top = file.parents[min(level, len(file.parents)) - 1]
    while (top.parent / "__init__.py").exists() or Path.cwd() in top.parent.parents:
        top = top.parent
    return top


def _loaded(path: Path, file: Path) -> ModuleType:
    """Load a file or a package under its own name or, if another module has that, a free one."""
    name = (path.name if path.is_dir() else path.stem).replace(".", "_")
    while name in sys.modules and _files.get(name) != path and not _is_from(name, file):
        name = f"_{name}"
    if name in sys.modules:
        return sys.modules[name]
    if file.exists():
        spec = importlib.util.spec_from_file_location(name, file)
    else:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    assert spec
    _files[name], sys.modules[name] = path, (module := importlib.util.module_from_spec(spec))
    try:
        if file.exists() and spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_from(name: str, file: Path) -> bool:
    return getattr(sys.modules[name], "__file__", None) == str(file)
