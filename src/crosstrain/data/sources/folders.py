"""List a folder of labelled images. Light, since the planner needs it for keys."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from crosstrain.data.sources import ambiguities, naming
from crosstrain.data.sources.ambiguities import Ambiguity, Reading, class_in_name
from crosstrain.data.sources.naming import SPLITS, ListedImage, canonical, some_of, split_named
from crosstrain.data.sources.tree import MAX_DEPTH, Contents
from crosstrain.errors import CrosstrainError

_LAYOUT = "expected train/<class>/* and test/<class>/*, or just <class>/*"
_MASKS = re.compile(r"(?i).*(mask|segment|annotation|label)")

Classes = dict[str, list[str]]
"""Each class's folders."""


class FolderListing:
    """Iterate for the images, by split, class and name; `warnings` is complete after that."""

    def __init__(
        self, root: Path, class_depth: int | None = None, split: str = "", *, trains: bool = True
    ) -> None:
        """With `split`, the whole folder is that split. One that `trains` needs two classes."""
        self._root, self._depth, self._split = root, class_depth, split
        self._needs_classes = trains and class_depth is None and split in ("", "train")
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
        root, filled = self._entered(), defaultdict[str, set[str]](set)
        layout = self._layout(root)
        for split in filter(layout.__contains__, SPLITS):
            for label in naming.in_class_order(layout[split]):
                for path in chain.from_iterable(map(self.images_under, layout[split][label])):
                    if not (own := label or class_in_name(path)):
                        raise CrosstrainError(f"{path}: no class comes before its name's number")
                    filled[split].add(own)
                    yield ListedImage(split, own, path)
        if ambiguity := self._meaningless(root, filled):
            raise ambiguity.error(root)
        if empty := sorted(set().union(*layout.values()) - {""}.union(*filled.values())):
            self._notes.append(f"empty classes, with no image, were left out: {some_of(empty)}")

    def images_under(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        real = os.path.realpath(folder)
        if any(f"{each}/".startswith(f"{real.rstrip('/')}/") for each in above):
            self._notes.append(f"{canonical(folder)} links to a folder above it, and was left out")
            return
        if len(above) > MAX_DEPTH:
            raise CrosstrainError(f"{folder}: folders nest at most {MAX_DEPTH} levels deep")
        contents = Contents.of(folder)
        for name in contents.names:
            if name in contents.folders:
                yield from self.images_under(f"{folder}/{name}", (*above, real))
            elif naming.is_image_name(name):
                yield f"{folder}/{name}"
            else:
                self._strays += 1
                self._first_stray = self._first_stray or f"{folder}/{name}"

    def _entered(self) -> Contents:
        """An archive usually wraps everything in one folder, with others for notes beside it."""
        root = Contents.of(str(self._root))
        for _ in range(MAX_DEPTH if self._depth is None else 0):
            holders = sorted(root.folders) if len(root.folders) == 1 else root.with_images()
            if len(holders) != 1 or split_named(holders[0]) not in (None, self._split):
                break
            inner = root.inside(holders[0])
            subfolders = len(inner.folders)
            if subfolders < min(2, len(root.folders)) or len(inner.images) > subfolders:
                break
            root = inner
        return root

    def _layout(self, root: Contents) -> dict[str, Classes]:
        splits = {self._split: root} if self._split else self._splits(root)
        if self._depth is not None:
            return self._at_depth(root, splits, self._depth)
        if splits is None and (turned := self._classes_then_splits(root)):
            if ambiguity := ambiguities.masks_or_classes(root, root.with_images()):
                raise ambiguity.error(root)
            return turned
        splits = splits or {"train": root}
        return {split: self._classes(root, each) for split, each in splits.items()}

    def _at_depth(
        self, root: Contents, splits: dict[str, Contents] | None, depth: int
    ) -> dict[str, Classes]:
        """Count `depth` from the splits or, where they have no folders that deep, from above."""
        attempts = (splits, depth), (splits, max(1, depth - 1)), ({"train": root}, depth)
        for parents, levels in attempts:
            layout: dict[str, Classes] = defaultdict(lambda: defaultdict(list))
            for split, contents in (parents or {}).items():
                for folder in contents.below(levels - 1) if levels else ():
                    for name, paths in self._folders_in(folder).items():
                        layout[split][name] += paths
                if not levels:
                    layout[split][""] = [contents.path]
            if layout:
                return layout
        return {}

    def _splits(self, root: Contents) -> dict[str, Contents] | None:
        named = {name: split for name in sorted(root.folders) if (split := split_named(name))}
        if not _are_splits(root, list(named)):
            return None
        _refuse_dangling_links(root)
        splits: dict[str, Contents] = {}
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

    def _classes_then_splits(self, root: Contents) -> dict[str, Classes] | None:
        layout: dict[str, Classes] = defaultdict(lambda: defaultdict(list))
        for name in root.with_images():
            if root.has_images_in(name):
                return None
            for inner in root.inside(name).with_images():
                if (split := split_named(inner)) is None:
                    return None
                layout[split][canonical(name)].append(f"{root.path}/{name}/{inner}")
        return layout if len(layout) > 1 and len(layout.get("train", ())) > 1 else None

    def _classes(self, root: Contents, contents: Contents) -> Classes:
        classes, names = self._folders_in(contents), contents.with_images()
        shared = ambiguities.shared_subfolders(contents, names)
        masks = list(filter(_MASKS.match, shared))
        if masks and [name.lower() for name in shared if name not in masks] == ["images"]:
            self._notes.append(
                f"every class holds the same folders, {some_of(shared)}, and only its images are "
                "read; `class_depth: 1` reads the masks as examples too"
            )
            (images,) = set(shared) - set(masks)
            return {
                name: [f"{each}/{images}" for each in paths if Path(each, images).is_dir()] or paths
                for name, paths in classes.items()
            }
        if ambiguity := (
            ambiguities.splits_or_classes(contents, names)
            or ambiguities.masks_or_classes(contents, names)
            or ambiguities.unclear_depth(contents, names)
        ):
            if contents is not root or self._split:
                # The splits are known, so it is only a matter of how deep the classes lie.
                own = {} if self._split else {"folder": root.path}
                readings = [
                    Reading(each.condition, own | {"class_depth": each.options["class_depth"]})
                    for each in ambiguity.readings
                    if "class_depth" in each.options
                ]
                ambiguity = Ambiguity(ambiguity.cause, readings)
            raise ambiguity.error(root)
        are_groups = len(names) > 1 and not any(map(contents.has_images_in, names))
        if are_groups and any(len(contents.inside(name).with_images()) > 1 for name in names):
            self._notes.append(
                f"the classes are {some_of(list(map(canonical, names)), 3)}, which hold only "
                "further folders; `class_depth: 2` takes those, and `class_depth: 1` confirms this"
            )
        return classes

    def _folders_in(self, contents: Contents) -> Classes:
        _refuse_dangling_links(contents)
        if loose := contents.images:
            self._notes.append(
                f"images in {canonical(contents.path)} that are in no class folder were left out: "
                f"{some_of([canonical(name) for name in loose], 3)}"
            )
        classes = defaultdict(list)
        for name in sorted(contents.folders):
            classes[canonical(name)].append(f"{contents.path}/{name}")
        return classes

    def _meaningless(self, root: Contents, filled: dict[str, set[str]]) -> Ambiguity | None:
        """`filled` holds each split's classes that have an image."""
        trained, path = filled.get("train", set()), root.path
        alien = [split for split, own in filled.items() if trained and trained.isdisjoint(own)]
        if not filled:
            cause = f"no images in class folders; {_LAYOUT}"
        elif alien:
            cause = (
                f"the {alien[0]} split has none of the classes of training, so all would score 0%"
            )
        elif self._needs_classes and len(trained) == 1:
            cause = f"it has only one class, {some_of(list(trained))}, so all would score 100%"
        else:
            return None
        readings = [
            Reading(f"{Path(*options.values()).name} has the labels", options, True)
            for folder in (root, *(root.inside(each) for each in sorted(root.folders)[:3]))
            for options, _ in ambiguities.tables_in(folder)
        ]
        train = next((f"{path}/{n}" for n in root.folders if split_named(n) == "train"), path)
        if alien and len(trained) > 1:
            readings.append(
                Reading("only the training images have labels", {"folder": train}, True)
            )
        top = Contents.of(train)
        for folder in (top, *(top.below(1) if len(top.folders) == 1 else ())):
            if len(set(map(class_in_name, folder.images)) - {""}) > 1:
                named = {"folder": folder.path, "class_depth": 0}
                readings.append(Reading("each file's name starts with its class", named))
        if len(trained) == 1 and not alien:
            if len(list(top.below(2))) > 1:
                readings.append(
                    Reading("the classes lie deeper", {"folder": path, "class_depth": 2})
                )
            readings.append(Reading("that is meant", {"folder": path, "class_depth": 1}))
        return Ambiguity(cause, readings)


def _are_splits(root: Contents, named: list[str]) -> bool:
    """Tell splits from classes: a set of vehicles has a class that is called train."""
    if not named or root.folders == set(named):
        return bool(named)
    if len(named) > 1 and any(root.inside(name).folders for name in named):
        return True
    is_alone = set(root.with_images()) <= set(named)
    return is_alone and all(root.inside(name).holds_only_folders for name in named)


def _refuse_dangling_links(contents: Contents) -> None:
    """A dangling link may be a whole class or split, on a share that is not mounted."""
    for name in contents.names:
        if not naming.is_image_name(name) and not (path := Path(contents.path, name)).exists():
            raise CrosstrainError(f"{path}: a link to nothing; mend or remove it")
