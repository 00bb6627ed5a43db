"""List a folder of labelled images. Light, since the planner needs it for keys."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crosstrain.data.sources.naming import (
    SPLITS,
    ListedImage,
    canonical,
    in_class_order,
    is_image_name,
    is_junk,
    some_of,
    split_named,
)
from crosstrain.errors import CrosstrainError

_LAYOUT = "expected train/<class>/* and test/<class>/*, or just <class>/*"
_MAX_DEPTH = 100


@dataclass(frozen=True)
class _Contents:
    path: str
    names: list[str]
    """They are in order of name, without junk."""
    folders: set[str]

    @classmethod
    def of(cls, path: str) -> "_Contents":
        names, folders = [], set()
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if not is_junk(entry.name):
                        names.append(entry.name)
                        if _is_folder(entry):
                            folders.add(entry.name)
        except OSError as error:
            raise CrosstrainError(f"{path}: {error.strerror}") from None
        # Sorting twice settles names that differ only in how an accent is encoded.
        names.sort()
        if not all(map(str.isascii, names)):
            names.sort(key=canonical)
        return cls(path, names, folders)

    def inside(self, name: str) -> "_Contents":
        return self.of(f"{self.path}/{name}")

    @property
    def images(self) -> list[str]:
        return [name for name in self.names if name not in self.folders and is_image_name(name)]

    @property
    def holds_only_folders(self) -> bool:
        return bool(self.folders) and not self.images


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


class FolderListing:
    """Iterate for the images, by split, class and name; `warnings` is complete after that."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._notes: list[str] = []
        self._strays = 0
        self._first_stray = ""

    @property
    def warnings(self) -> list[str]:
        strays = (
            f"files that are not images by name were left out: {self._strays:,}, such as "
            f"{canonical(self._first_stray)}"
        )
        return [*self._notes, strays] if self._strays else [*self._notes]

    def __iter__(self) -> Iterator[ListedImage]:
        seen: set[str] = set()
        filled: set[str] = set()
        for split, contents in self._splits().items():
            classes = self._classes(contents)
            seen.update(classes)
            for label in in_class_order(classes):
                for folder in classes[label]:
                    for path in self.images_under(folder):
                        filled.add(label)
                        yield ListedImage(split, label, path)
        if not filled:
            raise CrosstrainError(f"{self._root}: no images in class folders; {_LAYOUT}")
        if empty := sorted(seen - filled):
            self._notes.append(f"empty classes, with no image, were left out: {some_of(empty)}")

    def images_under(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        real = os.path.realpath(folder)
        if any(f"{each}/".startswith(f"{real.rstrip('/')}/") for each in above):
            self._notes.append(f"{canonical(folder)} links to a folder above it, and was left out")
            return
        if len(above) > _MAX_DEPTH:
            raise CrosstrainError(f"{folder}: folders nest at most {_MAX_DEPTH} levels deep")
        contents = _Contents.of(folder)
        for name in contents.names:
            if name in contents.folders:
                yield from self.images_under(f"{folder}/{name}", (*above, real))
            elif is_image_name(name):
                yield f"{folder}/{name}"
            else:
                self._strays += 1
                self._first_stray = self._first_stray or f"{folder}/{name}"

    def _splits(self) -> dict[str, _Contents]:
        root = _Contents.of(str(self._root))
        # An archive usually wraps everything in one folder.
        for _ in range(_MAX_DEPTH):
            if len(root.folders) != 1 or split_named(only := min(root.folders)):
                break
            if not (inner := root.inside(only)).folders or len(inner.images) > len(inner.folders):
                break
            root = inner
        named = {name: split for name in sorted(root.folders) if (split := split_named(name))}
        if not self._are_splits(root, list(named)):
            return {"train": root}
        self._refuse_dangling_links(root)
        splits: dict[str, _Contents] = {}
        for name, split in named.items():
            if split in splits:
                both = [each for each in named if named[each] == split]
                raise CrosstrainError(f"{root.path}: {some_of(both)} name one split; keep one")
            contents = root.inside(name)
            while len(contents.folders) == 1 and contents.holds_only_folders:
                inner = contents.inside(only := min(contents.folders))
                if split_named(only) != split or not inner.holds_only_folders:
                    break
                contents = inner
            splits[split] = contents
        if others := [canonical(name) for name in sorted(root.folders - named.keys())]:
            self._notes.append(f"folders that are not splits were left out: {some_of(others)}")
        return {split: splits[split] for split in SPLITS if split in splits}

    def _are_splits(self, root: _Contents, named: list[str]) -> bool:
        """Tell splits from classes: a set of vehicles has a class that is called train."""
        others = sorted(root.folders - set(named))
        if named and not others:
            return True
        if len(named) > 1 and any(root.inside(name).folders for name in named):
            return True
        suspects = [
            name
            for name in sorted(root.folders)
            if any(map(split_named, re.split(r"[^a-z]+", name.lower())))
            and root.inside(name).holds_only_folders
        ]
        if not named and len(suspects) < 2:
            return False
        if suspects == named and not any(self._has_images(root, name) for name in others):
            return True
        if len(suspects) > 1 or set(suspects) & set(named):
            raise CrosstrainError(
                f"{root.path}: cannot tell whether {some_of(sorted(root.folders))} are splits or "
                "classes; name split folders train, val and test, or list the images in a csv"
            )
        return False

    def _has_images(self, root: _Contents, name: str) -> bool:
        return any(FolderListing(self._root).images_under(f"{root.path}/{name}"))

    def _classes(self, contents: _Contents) -> dict[str, list[str]]:
        self._refuse_dangling_links(contents)
        if loose := contents.images:
            self._notes.append(
                f"images in {canonical(contents.path)} that are in no class folder were left out: "
                f"{some_of([canonical(name) for name in loose], 3)}"
            )
        classes = defaultdict(list)
        for name in sorted(contents.folders):
            classes[canonical(name)].append(f"{contents.path}/{name}")
        return classes

    def _refuse_dangling_links(self, contents: _Contents) -> None:
        """Such a link may be a whole class or split, on a share that is not mounted."""
        for name in contents.names:
            if not is_image_name(name) and not (path := Path(contents.path, name)).exists():
                raise CrosstrainError(f"{path}: a link to nothing; mend or remove it")
