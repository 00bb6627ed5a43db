"""Tell when a folder's subfolders are not plainly classes, and how else it could be read."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from crosstrain.data.sources.masks import images_and_masks
from crosstrain.data.sources.naming import SPLITS, canonical, some_of, split_hinted
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.shards import FORMATS
from crosstrain.data.sources.tree import Contents, drawn, first_with_images
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

_TABLE_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "jsonl"}
_NAMES_TRIED = 8


class Reading(NamedTuple):
    condition: str
    options: dict[str, Any]
    """A dataset's options, as a study writes them."""
    is_sure: bool = False
    """`crosstrain init` may choose this reading, since its user sees the study before it runs."""


class UnclearLayout(CrosstrainError):
    sure: Reading | None = None


class Ambiguity(NamedTuple):
    cause: str
    readings: list[Reading]
    """The likeliest is first."""

    def error(self, root: Contents) -> UnclearLayout:
        lines = [f"{root.path}: {self.cause}", *drawn(root)]
        for condition, options, _ in self.readings:
            lines += [f"  If {condition}, give the dataset:"]
            lines += [f"      {key}: {as_yaml(value)}" for key, value in options.items()]
        error = UnclearLayout("\n".join(lines))
        error.sure = next((each for each in self.readings[:1] if each.is_sure), None)
        return error


def as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    is_plain = isinstance(value, str) and re.fullmatch(
        r"(?!(?i:true|false|null|yes|no|on|off)$)[^\W\d][\w./-]*|/[\w./-]*", value
    )
    is_hidden = isinstance(value, str) and not value.isprintable()
    return value if is_plain else json.dumps(value, ensure_ascii=is_hidden)


def class_in_name(file: str) -> str:
    """Take all that comes before the number, as in cat.12.jpg or great_dane_7.png."""
    return canonical(re.split(r"\d", Path(file).stem, maxsplit=1)[0].strip(" ._-("))


def shared_subfolders(root: Contents, names: Sequence[str]) -> list[str]:
    """List the folders of images that all of these folders hold, if that is most of theirs."""
    inner = [set(root.inside(name).with_images()) for name in names if not root.has_images_in(name)]
    if len(inner) < max(2, len(names) / 2):
        return []
    shared = set.intersection(*inner)
    return sorted(shared) if len(shared) > max(1, min(map(len, inner)) / 2) else []


def splits_or_classes(root: Contents, names: Sequence[str]) -> Ambiguity | None:
    """`names` are the folders in `root` that would become classes."""
    shared, few = shared_subfolders(root, names), 1 < len(names) <= len(SPLITS)
    if not shared and not 1 < len(names) <= _NAMES_TRIED:
        return None
    tops = {name: root.inside(name) for name in names[:_NAMES_TRIED]}
    nested = [name for name, each in tops.items() if each.holds_only_folders and each.folders]
    branching = [name for name in nested if len(tops[name].with_images()) > 1]
    hints = {hint: name for name in names if (hint := split_hinted(name))}
    hinted = [name for name in names if split_hinted(name)]
    are_hinted = len(hints) > 1 and 2 * len(hinted) >= len(names)
    readings = [] if shared else [*_by_table(root, names), *(_by_file_name(tops) if few else ())]
    if shared:
        cause = f"each holds {some_of(list(map(canonical, shared)), 3)}"
    elif readings:
        cause = readings[0].condition
    elif "train" in hints and (are_hinted or (few and hints["train"] in branching)):
        cause = "they are named like splits"
    elif few and branching and len(nested) < len(names):
        cause = f'only "{branching[0]}" holds folders of images'
    else:
        return None

    if 1 < len(branching) == len(names) <= len(SPLITS):
        largest = sorted(names, key=lambda name: -sum(len(e.names) for e in tops[name].below(1)))
        is_named = len(hints) == len(names) and "train" in hints
        by_size = dict(zip(("train", "test", "validation"), largest, strict=False))
        roles = hints if is_named else by_size
        paths = {split: tops[roles[split]].path for split in SPLITS if split in roles}
        readings.append(Reading("they are splits", {"folder": paths}, is_named))
    if shared:
        pooled = {"folder": root.path, "class_depth": 2}
        readings.append(Reading("the folders inside them are the classes", pooled))
    if branching:
        only = "images" if "images" in branching else hints.get("train", branching[0])
        alone = Reading(f'only "{only}" holds labelled examples', {"folder": f"{root.path}/{only}"})
        readings.insert(0 if only == "images" else len(readings), alone)
    readings.append(Reading("they are classes", {"folder": root.path, "class_depth": 1}))
    listed = some_of(list(map(canonical, names)))
    return Ambiguity(f"cannot tell whether {listed} are splits or classes, since {cause}", readings)


def masks_or_classes(root: Contents, names: Sequence[str]) -> Ambiguity | None:
    if len(names) > _NAMES_TRIED or not (found := images_and_masks(root, names)):
        return None
    images, masks = map(canonical, found)
    is_whole = not split_hinted(Path(root.path).name)
    paired = {"folder": f"{root.path}/{found[0]}", "masks": f"{root.path}/{found[1]}"}
    return Ambiguity(
        f'"{masks}" seems to hold the masks of the images in "{images}", so they are no classes',
        [
            Reading("they are masks", paired, is_whole),
            Reading("they are classes after all", {"folder": root.path, "class_depth": 1}),
        ],
    )


def unclear_depth(root: Contents, names: Sequence[str]) -> Ambiguity | None:
    """Where all images lie three or more folders down, any level may be the classes."""
    if len(names) < 2 or any(map(root.has_images_in, names)):
        return None
    if any(top.has_images_in(name) for top in map(root.inside, names) for name in top.folders):
        return None
    deepest = first_with_images(root.inside(names[0]))
    folders = Path(deepest.path).relative_to(root.path).parts
    example = canonical("/".join([*folders, *deepest.images[:1]]))
    readings = [
        Reading(
            f'folders such as "{canonical("/".join(folders[:depth]))}" are the classes',
            {"folder": root.path, "class_depth": depth},
        )
        for depth in range(len(folders), 0, -1)
    ]
    cause = f"all images, such as {example}, lie 3 or more folders down"
    return Ambiguity(f"cannot tell which folders are the classes, since {cause}", readings)


def tables_in(root: Contents) -> Iterator[tuple[dict[str, str], list[tuple[str, str]]]]:
    """Yield each file that reads as a table of images, with the labels and paths that it lists."""
    for name in root.names:
        if name not in root.folders and (source := _TABLE_SUFFIXES.get(Path(name).suffix.lower())):
            options = {source: f"{root.path}/{name}"}
            with suppress(CrosstrainError):
                table = FORMATS[source](Path(options[source]), Dataset.model_validate(options))
                listed = [(each.label, each.path) for each in TableListing(table)]
                if Path(listed[0][1]).exists() and len({label for label, _ in listed}) > 1:
                    yield options, listed


def _by_table(root: Contents, names: Sequence[str]) -> Iterator[Reading]:
    for options, listed in tables_in(root):
        folders = {
            Path(path).relative_to(root.path).parts[0]
            for _, path in listed
            if Path(path).is_relative_to(root.path)
        }
        if len(folders) == 1 and folders < set(names):
            table, folder = Path(*options.values()).name, folders.pop()
            yield Reading(f'{table} gives the images in "{folder}" their labels', options, True)


def _by_file_name(tops: dict[str, Contents]) -> Iterator[Reading]:
    """Find classes in files' names. A camera's prefixes are capitals, and alike in every class."""
    counts = {name: Counter(map(class_in_name, each.images)) for name, each in tops.items()}
    for name, own in counts.items():
        is_mixed = 1 < len(own) <= own.total() / 2 and min(own.values()) >= max(own.values()) / 4
        are_words = all(len(word) > 0 and not word.isupper() for word in own)
        others = [each for other, each in counts.items() if other != name]
        if is_mixed and are_words and all(len(e) <= 1 and own.keys().isdisjoint(e) for e in others):
            examples = some_of(sorted(own), 2)
            condition = f'the names in "{name}" start with classes, such as {examples}'
            yield Reading(condition, {"folder": tops[name].path, "class_depth": 0}, True)
