"""Stamps: the file that a job writes last, with its keys and the sizes of the files that it made.

DVC gives results new times and carries none of Snakemake's metadata, so only a stamp can tell
whether they are current.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError

from crosstrain.files import write_atomically
from crosstrain.results import migrations

FORMAT_VERSION = 3
NUMERICS = 3
"""The version of what crosstrain computes. `training/numerics.py` lists the corrections."""


@dataclass(frozen=True)
class Stamp:
    key: str
    """What the plan knew of the job."""
    content: str
    """The key of what the job really read."""
    numerics: int
    files: dict[str, int]

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION} | asdict(self)) + "\n")
        for old in migrations.old_stamps(path):
            old.unlink()


def write_stamp(path: Path, key: str, content: str, files: Iterable[Path]) -> None:
    sizes = {os.path.relpath(file, path.parent): file.stat().st_size for file in sorted(files)}
    Stamp(key, content, NUMERICS, sizes).write(path)


def read_stamp(path: Path) -> Stamp | None:
    """A stamp counts as absent when one of its files is missing or cut short."""
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else migrations.old_stamp(path)
        stamp = Stamp(stored["key"], stored["content"], stored["numerics"], stored["files"])
        for name, size in stamp.files.items():
            file = Path(os.path.normpath(path.parent / name))
            if file.stat().st_size != size:
                if file.suffix != ".json":
                    return None
                # A checkout may have changed its line ends.
                json.loads(file.read_bytes())
        return stamp
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, SafetensorError):
        return None


def remove_stamp(path: Path) -> None:
    for each in (path, *migrations.old_stamps(path)):
        each.unlink(missing_ok=True)
