"""The workflow, locks, profiles and studies: inside an installed wheel, or in the checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
ENTRY = PACKAGE / "__main__.py"


def lock_file(environment: str) -> Path:
    return ROOT / "envs" / f"{environment}.txt"
