"""Find the line of a model's code that is running."""

import re
import sys
from functools import cache
from types import FrameType

from crosstrain.importers.user_code import is_model_code, shortened

# The frameworks ship models too.
_ZOOS = re.compile(r"keras/src/applications/|paddle/vision/models/")


def current_line(maker_of: object = None) -> str:
    """With `maker_of`, pass over the constructors of that module itself."""
    frame = model_frame()
    while maker_of is not None and frame and frame.f_locals.get("self") is maker_of:
        frame = model_frame(frame)
    return named(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def named(file: str, line: int) -> str:
    return f"{_shown(file)}:{line}"


def model_frame(above: FrameType | None = None) -> FrameType | None:
    frame = (above or sys._getframe()).f_back
    while frame and not _shown(frame.f_code.co_filename):
        # What lies beyond is whoever started crosstrain.
        if frame.f_globals.get("__name__") == "crosstrain.diff.job":
            return None
        frame = frame.f_back
    return frame


@cache
def _shown(file: str) -> str:
    return shortened(file) if is_model_code(file) or _ZOOS.search(file) else ""
