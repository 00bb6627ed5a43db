"""Prepare images with a mask for each, from `{folder, masks}`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.data import checks, selection
from crosstrain.data.prepared import field_file
from crosstrain.data.sources.decoding import Broken
from crosstrain.data.sources.fitting import conform_mask
from crosstrain.data.sources.images import describe_broken, image_files
from crosstrain.data.sources.mask_classes import Coding, coding_of
from crosstrain.data.sources.mask_files import Census, read_mask
from crosstrain.data.sources.naming import SPLITS, canonical, some_of
from crosstrain.data.sources.pairing import files_in, pair, sides_of
from crosstrain.data.sources.parallel import in_parallel
from crosstrain.data.sources.readers import Reader
from crosstrain.data.sources.source import UNUSED, Form, Source
from crosstrain.data.storing import form_of, versions_of, write_splits
from crosstrain.data.writing import write_arrays
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Manifest

_CHUNK = 16
_Pair = tuple[str, str]
"""The paths of an image and of its mask."""
_TURNS = {
    "copied": "they have the size of the images as stored, and are turned with them",
    "doubtful": "they are taken to fit the images as a viewer shows them; check that in the "
    "picture from `crosstrain inspect`",
}


def fill_with_masks(folder: Path, reader: Reader, like: Manifest | None) -> Manifest:
    dataset, form = reader.dataset, form_of(reader.dataset, like)
    source, pairs, faults = masked_source(reader)
    broken = source.rows.find_broken(len(pairs), form) if dataset.skip_broken else {}
    faults |= {pairs[index][0]: cause for index, cause in broken.items()}
    source.splits[list(broken)] = UNUSED
    census, unread = _survey(source, pairs, by_colour=False)
    if by_colour := census.has_shuffled_palettes:
        census, unread = _survey(source, pairs, by_colour=True)
    faults |= {pairs[index][1]: cause for index, cause in unread.items()}
    source.splits[list(unread)] = UNUSED
    faults = {canonical(path): cause for path, cause in faults.items()}
    if faults and not (dataset.skip_broken and census.pixels):
        advice = "mend or remove them" + (", or set skip_broken: true" if census.pixels else "")
        raise CrosstrainError("\n".join([*describe_broken(faults), advice]))
    coding = coding_of(census, dataset.ignore, like)

    if like is None:
        selection.fill_missing_splits(source, dataset.split)
    else:
        source = selection.as_test_split(source, source.classes)
    selection.apply_limit(source, dataset.limit)
    totals = {name: n for s, name in enumerate(SPLITS) if (n := int(source.class_counts(s).sum()))}
    print("preparing " + ", ".join(f"{n:,} {name}" for name, n in totals.items()), flush=True)
    shape = write_splits(source, totals, form, folder)
    present = {}
    for name, total in totals.items():
        work = partial(_read_masks, coding, form, by_colour)
        masks = in_parallel(work, _chunks(source.indices(SPLITS.index(name)), pairs))
        present[name] = found = set[int]()
        write_arrays(_noting(masks, found), {field_file(folder, name, LABELS): total})
    manifest = Manifest(
        classes=coding.classes,
        shape=shape,
        class_counts={name: (total,) for name, total in totals.items()},
        labelled_for="segmentation",
        ignore=coding.ignore,
        skipped=tuple(f"{name}: {cause}" for name, cause in faults.items()),
        versions=versions_of(None),
    )
    warnings = [*source.warnings, *source.rows.warnings(trains=like is None), *coding.warnings]
    if faults:
        warnings.append(
            f"broken or unpaired files skipped: {len(faults):,} ({some_of([*faults], 3)})"
        )
    if by_colour:
        warnings.append("the masks' palettes differ, so their colours are read, not their indices")
    warnings += (
        f"masks such as {census.examples[turn]} lack their images' EXIF orientation; {what}"
        for turn, what in _TURNS.items()
        if turn in census.examples
    )
    if like is None:
        warnings += _class_warnings(coding, present)
        warnings += checks.overlap_warnings(folder, manifest, source, reader.scratch)
    return manifest.model_copy(update={"warnings": tuple(warnings)})


def masked_source(reader: Reader) -> tuple[Source, list[_Pair], dict[str, str]]:
    """Give the images as a source of one class, their pairs, and why other files have none."""
    sides = []
    for key, parts in zip(("folder", "masks"), sides_of(reader.dataset), strict=True):
        files = [x for s, part in parts.items() for x in files_in(reader.folder_of(part), s)]
        if not files:
            raise CrosstrainError(f"{key}: {next(iter(parts.values())).path} holds no image file")
        sides.append(files)
    found, unpaired = pair(*sides)
    if not found:
        names = " or ".join(canonical(files[0].path) for files in sides)
        raise CrosstrainError(
            f"no image, such as {names}, pairs with a mask; give each mask its image's name, as in "
            "images/cat.jpg and masks/cat.png"
        )
    splits = [image.split or mask.split for image, mask in found]
    counts, warnings = Counter(splits), []
    if counts[""] and counts.keys() - {"", "train"}:
        warnings.append(
            f"images in no split's folder are trained on: {counts['']:,}, such as "
            f"{canonical(found[splits.index('')][0].path)}"
        )
    pairs = [(image.path, mask.path) for image, mask in found]
    numbers = np.array([SPLITS.index(split or "train") for split in splits], np.uint8)
    rows = image_files(lambda index: pairs[index][0])
    labels = np.zeros(len(pairs), np.int32)
    return Source(("",), labels, numbers, rows, (*reader.warnings, *warnings)), pairs, unpaired


def _chunks(blocks: Iterable[np.ndarray], pairs: Sequence[_Pair]) -> Iterator[dict[int, _Pair]]:
    for block in blocks:
        for start in range(0, len(block), _CHUNK):
            yield {index: pairs[index] for index in block[start : start + _CHUNK].tolist()}


def _survey(source: Source, pairs: list[_Pair], by_colour: bool) -> tuple[Census, dict[int, str]]:
    """Read every mask, whatever the limit, since the classes are those of the whole dataset."""
    census, broken = Census(), dict[int, str]()
    progress = events.Progress("checked", len(pairs), "masks")
    chunks = _chunks([np.flatnonzero(source.splits != UNUSED)], pairs)
    for done, own, causes in in_parallel(partial(_count, by_colour), chunks):
        census.add(own)
        broken |= causes
        progress.advance(done)
        if "crowded" in census.examples and max(census.pixels) > 65535:
            break  # These are photographs, which `coding_of` refuses.
    return census, broken


def _count(by_colour: bool, chunk: dict[int, _Pair]) -> tuple[int, Census, dict[int, str]]:
    census, broken = Census(), {}
    for index, (image, file) in chunk.items():
        if isinstance(mask := read_mask(image, file, by_colour=by_colour), Broken):
            broken[index] = mask.cause
        else:
            census.count(mask, canonical(file))
    return len(chunk), census, broken


def _read_masks(coding: Coding, form: Form, by_colour: bool, chunk: dict[int, _Pair]) -> np.ndarray:
    masks = []
    for image, file in chunk.values():
        if isinstance(mask := read_mask(image, file, by_colour=by_colour), Broken):
            raise CrosstrainError(f"{canonical(file)}: {mask.cause}")
        masks.append(conform_mask(coding(mask), form, coding.ignore or 0))
    return np.stack(masks)


def _noting(batches: Iterable[np.ndarray], found: set[int]) -> Iterator[np.ndarray]:
    for batch in batches:
        found.update(np.unique(batch).tolist())
        yield batch


def _class_warnings(coding: Coding, present: dict[str, set[int]]) -> Iterator[str]:
    if len(present["train"] - {coding.ignore}) < 2:
        raise CrosstrainError(
            "the training masks hold only one class, so there is nothing to learn; check `masks` "
            "and `ignore`, and that `size` keeps the smallest regions"
        )
    for split, what in (
        ("train", "can never be learned"),
        ("test", "are scored only if predicted"),
    ):
        seen = present[split] | {coding.ignore}
        if absent := [name for number, name in enumerate(coding.classes) if number not in seen]:
            yield f"classes with no pixel in the {split} split {what}: {some_of(absent)}"
