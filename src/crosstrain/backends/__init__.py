"""The frameworks. Each is a folder with the same files, found by its name and loaded on demand.

Two frameworks are never imported into one process.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from crosstrain.backends.api import NetworkSpec, ProcessGroup
    from crosstrain.backends.base import Backend
    from crosstrain.backends.info import Info

_started: dict[str, "Backend"] = {}


def load_part(backend: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}.{part}")


def load_info(backend: str) -> "Info":
    """What can be known of a framework without importing it."""
    return cast("Info", load_part(backend, "info"))


def start_backend(backend: str, spec: "NetworkSpec", process_group: "ProcessGroup") -> "Backend":
    """The first call fixes this process's threads, device and peers, to suit its `spec`."""
    if backend not in _started:
        _started[backend] = load_part(backend, "backend").Backend(spec, process_group)
    return _started[backend]
