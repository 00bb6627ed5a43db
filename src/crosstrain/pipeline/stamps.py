"""Stamps: a job's one declared output, written last, which lists the files that it made.

Results have fixed paths and DVC gives them new times, so neither can tell Snakemake whether they
are current. A stamp has the job's key in its name, and can.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from crosstrain.files import write_atomically

FORMAT_VERSION = 1


def write_stamp(stamp: Path, files: Iterable[Path]) -> None:
    names = sorted(os.path.relpath(file, stamp.parent) for file in files)
    write_atomically(stamp, json.dumps({"format_version": FORMAT_VERSION, "files": names}) + "\n")


def is_stamped(stamp: Path) -> bool:
    """A stamp whose files are missing counts as absent."""
    try:
        names = json.loads(stamp.read_bytes())["files"]
        return all(Path(os.path.normpath(stamp.parent / name)).exists() for name in names)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def clear_stamps(stamp: Path) -> None:
    """Remove the stamps of this job under any key, before it overwrites what they vouch for."""
    stage = stamp.name.partition("-")[0]
    for old in stamp.parent.glob(f"{stage}-*.key"):
        old.unlink(missing_ok=True)
