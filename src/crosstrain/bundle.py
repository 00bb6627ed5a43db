"""The workflow, locks, profiles and studies: inside an installed wheel, or in the checkout."""

import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
ENTRY = PACKAGE / "__main__.py"
OWN_COMMAND = (sys.executable, "-P", str(ENTRY))
"""Starts this crosstrain again, in this Python."""


def lock_file(environment: str) -> Path:
    return ROOT / "envs" / f"{environment}.txt"
