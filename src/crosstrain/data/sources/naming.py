"""What the names of files, splits and classes mean, however a system has spelled them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SPLITS = ("train", "validation", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
# The last row cannot be decoded. Such files are reported as broken, not passed over in silence.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".jxl"),
)


class ListedImage(NamedTuple):
    split: str
    label: str
    path: str


def canonical(name: str) -> str:
    """One spelling for composed and decomposed accents, with bytes that are no text escaped."""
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


def in_class_order(names: Iterable[str]) -> tuple[str, ...]:
    """Integers by value; as text when any name is not an integer."""
    ordered = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,100}", name) for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def some_of(names: Sequence[object], shown: int = 5) -> str:
    listed = ", ".join(f'"{name}"' for name in names[:shown])
    return listed + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
