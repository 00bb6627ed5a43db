"""Faults in a dataset that would spoil a study, though it could train."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice
from pathlib import Path

import numpy as np

from crosstrain.data.prepared import open_split
from crosstrain.data.sources.naming import SPLITS, some_of
from crosstrain.data.sources.source import Source, in_blocks
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest


def refuse_meaningless(
    classes: tuple[str, ...], counts: dict[str, np.ndarray], allows_one: bool
) -> None:
    if len(classes) == 1 and not allows_one:
        raise CrosstrainError(
            f"there is only one class, {some_of(classes)}, so every model would score 100%; check "
            "which column or array holds the labels"
        )
    for split in SPLITS[1:]:
        if counts[split].any() and not (counts[split] * counts["train"]).any():
            own, trained = ([classes[n] for n in counts[s].nonzero()[0]] for s in (split, "train"))
            raise CrosstrainError(
                f"the {split} split has none of the classes of training, so every model would "
                f"score 0%: it has {some_of(own, 3)}, and training has {some_of(trained, 3)}; if "
                "its labels are withheld, leave it out"
            )


def class_warnings(manifest: Manifest) -> Iterator[str]:
    present = {
        split: {name for name, count in zip(manifest.classes, counts, strict=True) if count}
        for split, counts in manifest.class_counts.items()
    }
    if empty := [c for c in manifest.classes if not any(c in each for each in present.values())]:
        yield f"empty classes, with no example in any split: {some_of(empty)}"
    for split in SPLITS[1:]:
        if unseen := sorted(present.get(split, set()) - present["train"]):
            yield (
                f"classes in the {split} split that training lacks, so they can never be "
                f"learned: {some_of(unseen)}"
            )
    if untested := sorted(present["train"] - present["test"]):
        yield f"classes with no test example, so they are never scored: {some_of(untested)}"
    if len(manifest.classes) == 1:
        yield f"there is only one class, {some_of(manifest.classes)}, so every model scores 100%"
    yield from alike_warnings(manifest.classes, "classes")


def label_warnings(folder: Path, manifest: Manifest) -> Iterator[str]:
    for split, effect in (("train", "can never be learned"), ("test", "are left out of the mAP")):
        counts = open_split(folder, split).labels.sum(0)
        if not counts.any():
            raise CrosstrainError(f"no {split} example has any label; check `columns.label`")
        if absent := [manifest.classes[n] for n in np.flatnonzero(counts == 0)]:
            yield f"labels that no {split} example has, so they {effect}: {some_of(absent)}"
    yield from alike_warnings(manifest.classes, "labels")


def alike_warnings(names: Iterable[str], kind: str) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in filter(None, names):
        plain = unicodedata.normalize("NFKC", name).strip().casefold()
        spellings[plain.lstrip("0").rstrip(".")].append(name)
    if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
        yield f"these count as different {kind}, though they look alike: {some_of(alike, 6)}"


def overlap_warnings(
    folder: Path, manifest: Manifest, source: Source, scratch: Path
) -> Iterator[str]:
    """Compare prepared pixels, so that a copy in another format or under another name is found."""
    splits = [split for split in SPLITS if manifest.count(split)]
    hashes = {split: _hashes(open_split(folder, split).inputs, scratch / split) for split in splits}
    for earlier, later in combinations(splits, 2):
        known = np.memmap(scratch / "sorted", np.uint64, "w+", shape=len(hashes[earlier]))
        known[:] = hashes[earlier]
        known.sort()
        count, first = 0, None
        for start, block in in_blocks(hashes[later]):
            found = known[np.searchsorted(known, block).clip(max=len(known) - 1)] == block
            count += int(found.sum())
            if first is None and found.any():
                first = start + int(found.argmax())
        if first is not None:
            twin = int((hashes[earlier] == hashes[later][first]).argmax())
            yield (
                f"{count:,} of the {len(hashes[later]):,} {later} examples "
                f"{'is' if count == 1 else 'are'} identical to one in the {earlier} split, which "
                f"flatters the scores; for example {_name(source, later, first)} duplicates "
                f"{_name(source, earlier, twin)}"
            )


def _hashes(examples: np.ndarray, file: Path) -> np.ndarray:
    with file.open("wb") as stream:
        for example in np.asarray(examples):
            stream.write(hashlib.blake2b(example.data, digest_size=8).digest())
    return np.memmap(file, np.uint64, "r")


def _name(source: Source, split: str, position: int) -> str:
    indices = chain.from_iterable(source.indices(SPLITS.index(split)))
    return source.rows.name(int(next(islice(indices, position, None))))
