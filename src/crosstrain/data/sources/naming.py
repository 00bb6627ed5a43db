"""What the names of files, splits and classes mean, however a system has spelled them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from crosstrain.errors import CrosstrainError

SPLITS = ("train", "validation", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
# The last cannot be decoded. Such files are reported as broken, not passed over in silence.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
    ".jxl",
)
_IDX_NAME = re.compile(
    r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-._]idx\d[-._]ubyte(?:\.gz)?"
)


class ListedImage(NamedTuple):
    split: str
    label: str
    path: str


def canonical(name: str) -> str:
    """Give composed and decomposed accents one spelling, and escape bytes that are no text."""
    if name.isascii():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def is_image_name(name: str) -> bool:
    return name.lower().rstrip().endswith(_IMAGE_SUFFIXES)


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.strip().lower())


def words_of(name: str) -> list[str]:
    """Cut a name into lower-case words, at any other character and where a capital starts one."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_hinted(name: str) -> str | None:
    """Find the split in a name such as `seg_train`, `test1`, `is_valid` or `TrainSet`."""
    stems = (re.sub(r"(set|data|images)$", "", word) for word in words_of(name))
    found = set(map(split_named, stems)) - {None}
    return found.pop() if len(found) == 1 else None


def in_class_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort integers by value, or all as text when any name is not an integer."""
    ordered = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,100}", name) for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def some_of(names: Sequence[object], shown: int = 5) -> str:
    listed = ", ".join(f'"{name}"' for name in names[:shown])
    return listed + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def has_idx_files(folder: Path) -> bool:
    return any(folder.glob("*idx?[-._]ubyte*"))


def find_idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """Find the file for each split and kind, such as `("test", "labels")`."""
    if not folder.is_dir():
        raise CrosstrainError(f"{folder}: expected a folder with the four MNIST-style files")
    found: dict[tuple[str, str], Path] = {}
    # Some archivers unpack each file into a folder of the same name.
    for path in sorted([*folder.iterdir(), *folder.glob("*ubyte/*")]):
        match = _IDX_NAME.fullmatch(path.name.lower())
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
