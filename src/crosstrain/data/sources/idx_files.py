"""Find the four MNIST-style files in a folder. Light, since the planner needs it for keys."""

import re
from pathlib import Path

from crosstrain.data.sources.naming import is_junk
from crosstrain.errors import CrosstrainError

_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-._]idx\d[-._]ubyte(?:\.gz)?")


def find_idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The file for each split and kind, such as `("test", "labels")`."""
    if not folder.is_dir():
        raise CrosstrainError(f"{folder}: expected a folder with the four MNIST-style files")
    found: dict[tuple[str, str], Path] = {}
    # Some archivers unpack each file into a folder of the same name.
    for path in sorted([*folder.iterdir(), *folder.glob("*ubyte/*")]):
        match = _NAME.fullmatch(path.name.lower())
        if not match or is_junk(path.name) or not path.is_file():
            continue
        split = "train" if match[1] == "train" else "test"
        other = found.setdefault((split, match[2]), path)
        if _stem(other) != _stem(path):
            raise CrosstrainError(
                f"{folder}: has both {other.name} and {path.name}; keep one dataset in a folder"
            )
    missing = [
        f"{prefix}-{kind}-idx{rank}-ubyte"
        for split, prefix in (("train", "train"), ("test", "t10k"))
        for kind, rank in (("images", 3), ("labels", 1))
        if (split, kind) not in found and (not found or any(split in key for key in found))
    ]
    if missing:
        raise CrosstrainError(f"{folder}: lacks {', '.join(missing)} (gzipped or not)")
    return found


def _stem(path: Path) -> str:
    return re.sub(r"[-._]", "", path.name.lower().removesuffix(".gz"))
