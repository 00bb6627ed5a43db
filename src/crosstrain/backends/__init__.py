"""The frameworks, each a folder with the same files, and loaded only when asked for.

TensorFlow and Paddle are never imported into one process.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from crosstrain.backends.protocol import Backend
    from crosstrain.backends.support import Settings


def load_part(backend: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}.{part}")


def load_settings(backend: str) -> "Settings":
    """What can be known of a framework without importing it."""
    return cast("Settings", load_part(backend, "settings"))


def load_backend(backend: str) -> "Backend":
    return cast("Backend", load_part(backend, "backend"))
