"""The workflow, locks, profiles and studies: inside an installed wheel, or in the checkout."""

import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
MACHINE_STUDIES = ROOT / "config" / "machine"
ENTRY = PACKAGE / "__main__.py"
OWN_COMMAND = (sys.executable, "-P", str(ENTRY))
"""Starts this crosstrain again, in this Python."""
BACKENDS = tuple(sorted(file.parent.name for file in PACKAGE.glob("backends/*/info.py")))
"""A backend is named as its folder is, which is also how Python imports the framework."""


def lock_file(environment: str) -> Path:
    return ROOT / "envs" / f"{environment}.txt"


def environment_name(backend: str, device: str) -> str:
    """A backend with no GPU lock has one lock for both devices."""
    return f"{backend}-gpu" if device == "gpu" and lock_file(f"{backend}-gpu").exists() else backend


def import_lock(backend: str) -> Path | None:
    """A backend may have a lock that adds the libraries in which its models are written."""
    return lock if (lock := lock_file(f"{backend}-import")).exists() else None


def image_names() -> list[str]:
    own = (environment_name(backend, device) for device in ("cpu", "gpu") for backend in BACKENDS)
    importing = (lock.stem for lock in map(import_lock, BACKENDS) if lock)
    return ["workflow", "tfds", *dict.fromkeys(own), *importing]
