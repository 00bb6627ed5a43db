"""Pair image files with their masks by name. Light, since the planner lists them for keys."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product, takewhile
from pathlib import Path
from typing import NamedTuple

from crosstrain.data.sources.folders import FolderListing
from crosstrain.data.sources.masks import is_mask_name, subject_of
from crosstrain.data.sources.naming import canonical, is_image_name, some_of, split_named
from crosstrain.study.datasets import Dataset


class File(NamedTuple):
    root: str
    name: str
    """Its path below the root."""
    given_split: str

    @property
    def path(self) -> str:
        return f"{self.root}/{self.name}"

    @property
    def folders(self) -> list[str]:
        return self.name.split("/")[:-1]

    @property
    def split(self) -> str:
        return self.given_split or next(filter(None, map(split_named, self.folders)), "")

    @property
    def stem(self) -> str:
        """Its name without the extension, or without both of `cat.jpg.png`."""
        stem = canonical(self.name).rpartition("/")[2].rpartition(".")[0].casefold()
        return stem.rpartition(".")[0] if is_image_name(stem) else stem


Pairing = tuple[list[tuple[File, File]], dict[str, str]]
"""Each image with its mask, and why each other file has no partner."""


def sides_of(dataset: Dataset) -> tuple[dict[str, Dataset], ...]:
    """Give the images' parts and the masks'. Each is a dataset whose `masks` is its `folder`."""
    places = (dataset.folder, dataset.masks)
    return tuple(dataset.model_copy(update={"folder": x, "masks": x}).parts for x in places)


def files_in(folder: Path, split: str = "") -> list[File]:
    root = str(folder)
    return [File(root, p[len(root) + 1 :], split) for p in FolderListing(folder).images_under(root)]


def pair(images: list[File], masks: list[File]) -> Pairing:
    """Use the strictest reading of the names among those that pair the most files."""
    images, masks = _apart(images, masks)
    best: Pairing | None = None
    for place, names in product(_PLACES, (_as_they_are, _without_affixes, _subjects)):
        groups: dict[tuple[str, str], tuple[list[File], list[File]]] = defaultdict(lambda: ([], []))
        for side, files in enumerate((images, masks)):
            for file, name in zip(files, names([each.stem for each in files]), strict=True):
                groups[place(file), name][side].append(file)
        found = _read_off(list(groups.values()))
        if best is None or len(found[0]) > len(best[0]):
            best = found
        if not best[1]:
            break
    assert best
    return best


def _apart(images: list[File], masks: list[File]) -> tuple[list[File], list[File]]:
    """Give a file that both sides list to the inner folder, or else judge it by its name."""
    as_image = {os.path.abspath(each.path): each for each in images}  # noqa: PTH100 (for speed)
    both = [(as_image[p], m) for m in masks if (p := os.path.abspath(m.path)) in as_image]  # noqa: PTH100
    is_named = any(is_mask_name(mask.name) for _, mask in both)
    no_images, no_masks = set(), set()
    for image, mask in both:
        if image.name != mask.name:
            is_mask = len(mask.name) < len(image.name)
        else:
            is_mask = is_mask_name(mask.name) if is_named else mask.name.lower().endswith(".png")
        if is_mask:
            no_images.add(image)
        else:
            no_masks.add(mask)
    return [x for x in images if x not in no_images], [x for x in masks if x not in no_masks]


def _read_off(groups: Sequence[tuple[list[File], list[File]]]) -> Pairing:
    pairs, unpaired = [], {}
    for images, masks in groups:
        if len(images) == len(masks) == 1 and len({images[0].split, masks[0].split} - {""}) < 2:
            pairs.append((images[0], masks[0]))
        elif images and masks and len(images + masks) > 2:
            names = some_of([canonical(each.name) for each in images + masks])
            unpaired[images[0].path] = f"several files have its name, so keep one pair ({names})"
        else:
            unpaired |= {each.path: "no mask has its name" for each in images}
            unpaired |= {each.path: "no image has its name" for each in masks}
    return pairs, unpaired


def _as_they_are(stems: list[str]) -> list[str]:
    return stems


def _without_affixes(stems: list[str]) -> list[str]:
    """Drop the words that every name starts or ends with, such as `_L` or `_manual1`."""
    words = [re.findall(r"[^\W\d_]+|\d+", stem) for stem in stems]
    for _ in range(2):
        columns = zip(*words, strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        words = [each[shared:][::-1] for each in words]
    return [" ".join(each) for each in words]


def _subjects(stems: list[str]) -> list[str]:
    return [" ".join(subject_of(stem)) for stem in stems]


def _folders(file: File) -> str:
    words = (word for folder in file.folders for word in subject_of(canonical(folder)))
    return " ".join([file.split, *(word for word in words if not split_named(word))])


_PLACES: tuple[Callable[[File], str], ...] = (_folders, lambda file: file.split, lambda _: "")
