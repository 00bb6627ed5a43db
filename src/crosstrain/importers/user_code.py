"""Tell the user's own code from installed code, and say where in it something went wrong."""

import os
import re
import site
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType

from crosstrain.bundle import BACKENDS, PACKAGE
from crosstrain.errors import CrosstrainError

Refusal = tuple[str, str]
"""A cause, and its place in the user's code."""
UNKNOWN_PLACE = "the model"
FRAMEWORKS = (*BACKENDS, "keras", "flax", "optax")
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib")))
INSTALLED = (*_LIBRARIES, *_STANDARD, str(PACKAGE))


@cache
def is_local(file: str) -> bool:
    """Say whether a file is the user's own, and not of Python, crosstrain or a package."""
    path = Path(file)
    return path.is_absolute() and not any(map(path.is_relative_to, INSTALLED))


@cache
def _in_site_packages(file: str) -> Path | None:
    path = Path(file)
    return next((path.relative_to(e) for e in _LIBRARIES if path.is_relative_to(e)), None)


def is_standard(file: str) -> bool:
    is_inside = any(map(Path(file).is_relative_to, _STANDARD)) and not _in_site_packages(file)
    return is_inside or file.startswith("<")


def is_model_code(file: str, frameworks: Iterable[str] = FRAMEWORKS) -> bool:
    """Say whether a file is the user's, or that of a library other than these frameworks."""
    inside = _in_site_packages(file)
    return inside.parts[0] not in frameworks if inside else is_local(file)


def place_of(frames: Iterable[tuple[str, int | None]], *frameworks: str) -> str:
    """Name the innermost line that is the user's, or else the innermost of a model's library."""
    theirs = [(file, line) for file, line in frames if is_model_code(file, frameworks)]
    for file, line in reversed([each for each in theirs if is_local(each[0])] or theirs):
        return f"{shortened(file)}:{line}"
    return UNKNOWN_PLACE


def place_of_code(function: object) -> str:
    code = getattr(function, "__code__", None)
    frames = [(code.co_filename, code.co_firstlineno)] if isinstance(code, CodeType) else []
    return place_of(frames)


def shortened(file: str) -> str:
    return str(_in_site_packages(file) or os.path.relpath(file))


def frames_of(error: BaseException) -> list[tuple[str, int | None]]:
    return [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]


def frames_in(printed: str) -> list[tuple[str, int]]:
    """Read the frames of a traceback that a framework has kept only as text."""
    return [(file, int(line)) for file, line in re.findall(r'File "(.*?)", line (\d+)', printed)]


class ModelFailed(CrosstrainError):
    """The user's code raised the exception that is this one's `__context__`."""


@contextmanager
def user_traceback() -> Iterator[None]:
    """Turn an error in the user's code into one that shows their frames, and none of ours."""
    try:
        yield
    except CrosstrainError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        shown = [each for each in frames if is_local(each.filename)]
        for frame in shown:
            frame.filename = shortened(frame.filename)
        lines = (*traceback.format_list(shown), *traceback.format_exception_only(error))
        shown_lines = textwrap.indent("".join(lines).rstrip(), "  ")
        raise ModelFailed(f"the model's own code failed:\n{shown_lines}") from None
