"""What a folder holds, and a picture of that in a few lines."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from crosstrain.data.sources.naming import canonical, is_image_name, is_junk
from crosstrain.errors import CrosstrainError
from crosstrain.wording import counted

MAX_DEPTH = 100
_FOLDERS_SHOWN = (4, 2, 1)
"""How many folders are drawn at each level."""


@dataclass(frozen=True)
class Contents:
    path: str
    names: list[str]
    """Sorted, and without junk."""
    folders: set[str]

    @classmethod
    def of(cls, path: str) -> "Contents":
        names, folders = [], set()
        for entry in _entries(path):
            names.append(entry.name)
            if _is_folder(entry):
                folders.add(entry.name)
        # Sorting twice settles names that differ only in how an accent is encoded.
        names.sort()
        if not all(map(str.isascii, names)):
            names.sort(key=canonical)
        return cls(path, names, folders)

    def inside(self, name: str) -> "Contents":
        return self.of(f"{self.path}/{name}")

    @property
    def images(self) -> list[str]:
        return [name for name in self.names if name not in self.folders and is_image_name(name)]

    @property
    def holds_only_folders(self) -> bool:
        return bool(self.folders) and not self.images

    def below(self, depth: int) -> Iterator["Contents"]:
        """Yield the folders that are this many levels further down."""
        if not depth:
            yield self
            return
        for name in sorted(self.folders):
            yield from self.inside(name).below(depth - 1)

    def with_images(self) -> list[str]:
        """Name the folders that hold an image, at any depth."""
        return [name for name in sorted(self.folders) if _has_images(f"{self.path}/{name}")]

    def has_images_in(self, name: str) -> bool:
        """Say whether a folder holds an image directly, without listing the rest of it."""
        entries = _entries(f"{self.path}/{name}")
        return any(is_image_name(each.name) and not _is_folder(each) for each in entries)


def _has_images(folder: str, depth: int = 0) -> bool:
    """Stop at the first image, so that a large folder is not listed."""
    inner = []
    for entry in _entries(folder):
        if _is_folder(entry):
            # A link may lead round in a circle.
            if depth < 2 or not entry.is_symlink():
                inner.append(entry.path)
        elif is_image_name(entry.name):
            return True
    return depth < MAX_DEPTH and any(_has_images(each, depth + 1) for each in inner)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not is_junk(entry.name))
    except OSError as error:
        raise CrosstrainError(f"{folder}: {error.strerror}") from None


def first_with_images(contents: Contents) -> Contents:
    """Descend to the first folder that has images of its own."""
    for _ in range(MAX_DEPTH):
        if contents.images or not (inner := contents.with_images()):
            break
        contents = contents.inside(inner[0])
    return contents


def drawn(folder: Contents, level: int = 0) -> Iterator[str]:
    images, indent = folder.images, "  " * (level + 1)
    others = [n for n in folder.names if n not in folder.folders and not is_image_name(n)]
    files = [f"{counted(len(images), 'image')}, such as {images[0]}"] if images else []
    name = folder.path.rpartition("/")[2] if level else folder.path
    yield canonical(f"{indent}{name}/  {', '.join([*files, *others[:2]])}").rstrip()
    shown = sorted(folder.folders)[: _FOLDERS_SHOWN[level] if level < len(_FOLDERS_SHOWN) else 0]
    for each in shown:
        yield from drawn(folder.inside(each), level + 1)
    if more := len(folder.folders) - len(shown):
        yield f"{indent}  ... {counted(more, 'more folder' if shown else 'folder')}"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
