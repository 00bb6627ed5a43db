"""The frameworks, each a folder with the same files, and loaded only when asked for.

TensorFlow and Paddle are never imported into one process.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from crosstrain.backends.api import Backend
    from crosstrain.backends.info import Info


def load_part(backend: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}.{part}")


def load_info(backend: str) -> "Info":
    """What can be known of a framework without importing it."""
    return cast("Info", load_part(backend, "info"))


def load_backend(backend: str) -> "Backend":
    return cast("Backend", load_part(backend, "backend"))
