"""Find and call the user's own code, and say where in it something went wrong."""

import importlib
import importlib.util
import os
import random
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.bundle import PACKAGE
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.models.layers.imported import Called

UNKNOWN_PLACE = "the model"
_INSTALLED = tuple({sys.prefix, sys.base_prefix, sysconfig.get_path("stdlib"), str(PACKAGE)})


def call(layer: Called, args: dict[str, Any]) -> Any:
    source, _, name = str(layer.call).rpartition(":")
    _modules_at_first_call()
    found = _module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise CrosstrainError(f'call: {source} has no "{name}"; {suggest(part, public)}')
        found = getattr(found, part)
    return found(**args)


@cache
def _modules_at_first_call() -> frozenset[str]:
    return frozenset(sys.modules)


@cache
def _module(source: str) -> Any:
    # A file's neighbours can be imported, as when Python runs it. It leaves no bytecode there.
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).parent.absolute() if is_file else Path.cwd()))
    sys.dont_write_bytecode = True
    if not is_file:
        return importlib.import_module(source)
    stem = Path(source).stem
    name = f"_{stem}" if stem in sys.modules else stem
    spec = importlib.util.spec_from_file_location(name, Path(source).absolute())
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def host_random_state() -> str:
    return repr((random.getstate(), [np.ravel(each).tolist() for each in np.random.get_state()]))


def local_files() -> list[Path]:
    """List the modules that the user's code has imported, and that no package installed."""
    modules = (sys.modules[name] for name in sys.modules.keys() - _modules_at_first_call())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    own = {each for each in files if isinstance(each, str) and _is_local(each)}
    return sorted(Path(os.path.relpath(each)) for each in own if Path(each).is_file())


def _is_local(file: str) -> bool:
    is_installed = file.startswith(_INSTALLED) or "-packages/" in file
    return Path(file).is_absolute() and not is_installed


def place_of(frames: Iterable[tuple[str, int | None]], *frameworks: str) -> str:
    """Name the innermost line that is the user's, or else the innermost of a model's library."""
    theirs = [(f, line) for f, line in frames if Path(f).is_absolute() and str(PACKAGE) not in f]
    libraries = [
        (f, line) for f, line in theirs if not any(f"-packages/{n}/" in f for n in frameworks)
    ]
    libraries = [(f, line) for f, line in libraries if "-packages/" in f]
    for file, line in reversed([each for each in theirs if _is_local(each[0])] or libraries):
        return f"{_shortened(file)}:{line}"
    return UNKNOWN_PLACE


def _shortened(file: str) -> str:
    return os.path.relpath(file) if _is_local(file) else file.rpartition("-packages/")[2]


def frames_of(error: BaseException) -> list[tuple[str, int | None]]:
    return [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]


def frames_in(printed: str) -> list[tuple[str, int]]:
    """Read the frames of a traceback that a framework has kept only as text."""
    return [(file, int(line)) for file, line in re.findall(r'File "(.*?)", line (\d+)', printed)]


@contextmanager
def showing_their_traceback() -> Iterator[None]:
    """Turn an error in the user's code into one that shows their frames, and none of ours."""
    try:
        yield
    except CrosstrainError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        shown = [each for each in frames if _is_local(each.filename)]
        for frame in shown:
            frame.filename = _shortened(frame.filename)
        lines = (*traceback.format_list(shown), *traceback.format_exception_only(error))
        shown_lines = textwrap.indent("".join(lines).rstrip(), "  ")
        raise CrosstrainError(f"the model's own code failed:\n{shown_lines}") from None
