"""Stamps: a job's one declared output, written last, which vouches for the files that it made.

Results have fixed paths and DVC gives them new times, so neither can tell Snakemake whether they
are current. A stamp has the job's plan key in its name, and its content key inside.
"""

import csv
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from crosstrain.files import write_atomically
from crosstrain.results.layout import RunFiles
from crosstrain.training.numerics import NUMERICS

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Stamp:
    path: Path
    content: str
    numerics: int


def write_stamp(path: Path, content: str, files: Iterable[Path]) -> None:
    sizes = {os.path.relpath(file, path.parent): file.stat().st_size for file in sorted(files)}
    stamp = {"format_version": FORMAT_VERSION, "content": content, "numerics": NUMERICS}
    write_atomically(path, json.dumps(stamp | {"files": sizes}) + "\n")


def read_stamp(path: Path) -> Stamp | None:
    """A stamp counts as absent when one of its files is missing or cut short."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] == 1:
            key = path.stem.partition("-")[2]
            stored = {"content": key, "numerics": 1, "files": dict.fromkeys(stored["files"])}
        for name, size in stored["files"].items():
            if not _is_whole(Path(os.path.normpath(path.parent / name)), size):
                return None
        return Stamp(path, stored["content"], stored["numerics"])
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, SafetensorError):
        return None


def find_stamp(path: Path, content: str) -> Stamp | None:
    """Find this job's stamp for that content, under whichever plan key it was made."""
    stamps = map(read_stamp, [path] if path.exists() else _under_any_key(path))
    return next((stamp for stamp in stamps if stamp and stamp.content == content), None)


def clear_stamps(path: Path) -> None:
    """Remove the stamps of this job under any key, before it overwrites what they vouch for."""
    for old in _under_any_key(path):
        old.unlink(missing_ok=True)


def _under_any_key(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name.partition('-')[0]}-*.key"))


def _is_whole(file: Path, size: int | None) -> bool:
    """Stamps of version 1 have no sizes, so there the file's own structure tells."""
    if file.stat().st_size == size:
        return True
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    elif size is not None:
        return False
    elif file.suffix == ".safetensors":
        safe_open(file, "numpy")
    elif file.suffix == ".npy":
        np.load(file, mmap_mode="r")
    elif file in ((run := RunFiles(file.parent)).steps, run.epochs):
        return _reaches_the_last_step(file, run)
    return True


def _reaches_the_last_step(table: Path, run: RunFiles) -> bool:
    record, text = json.loads(run.record.read_bytes()), table.read_text(encoding="utf-8")
    rows = list(csv.DictReader(text.splitlines()))
    if record["status"] != "ok" or not record["steps"]:
        return text.endswith("\n")
    # steps.csv counts from 0, and epochs.csv gives the steps done.
    last = record["steps"] - 1 if table == run.steps else record["steps"]
    return text.endswith("\n") and int(rows[-1]["step"]) == last
