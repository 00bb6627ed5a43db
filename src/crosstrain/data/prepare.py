"""From a dataset as the study describes it to the arrays that `prepared` opens."""

import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain.data import checks, selection
from crosstrain.data.naming import SPLITS, some_of
from crosstrain.data.prepared import MANIFEST, images_file, labels_file
from crosstrain.data.readers import read_source
from crosstrain.data.source import (
    TEST,
    UNUSED,
    Form,
    Source,
    class_counts,
    members,
    renumber,
)
from crosstrain.errors import CrosstrainError
from crosstrain.files import remove, replacing
from crosstrain.study.datasets import Dataset
from crosstrain.study.records import Manifest


def prepare(dataset: Dataset, folder: Path, *, like: Manifest | None = None) -> Manifest:
    """With `like`, write only a test split, with that manifest's classes and shape."""
    with replacing(folder) as draft:
        # Beside the result, since the system's temporary folder is often small, or is memory.
        scratch = draft / "scratch"
        scratch.mkdir(parents=True)
        source = read_source(dataset, scratch)
        broken = source.rows.find_broken(len(source.labels)) if dataset.skip_broken else {}
        source.splits[list(broken)] = UNUSED
        if like is None:
            selection.fill_missing_splits(source, dataset.split)
        else:
            source = _as_test_split(source, like)
        selection.apply_limit(source, dataset.limit)

        counts = {name: class_counts(source, split) for split, name in enumerate(SPLITS)}
        totals = {name: int(each.sum()) for name, each in counts.items() if each.any()}
        print("preparing " + ", ".join(f"{n:,} {name}" for name, n in totals.items()), flush=True)
        shape = _write_splits(source, totals, form_of(dataset, like), draft)
        if like is not None and shape != like.shape:
            raise CrosstrainError(
                f"the examples have shape {shape}, but the model was trained on {like.shape}"
            )
        manifest = Manifest(
            classes=source.classes,
            shape=shape,
            class_counts={name: tuple(counts[name].tolist()) for name in totals},
            skipped=tuple(f"{source.rows.name(at)}: {cause}" for at, cause in broken.items()),
        )
        warnings = list(source.warnings)
        if broken:
            names = [source.rows.name(index) for index in broken]
            warnings.append(f"broken images skipped: {len(broken):,} ({some_of(names, 3)})")
        if like is None:
            warnings += checks.class_warnings(manifest)
            warnings += checks.overlap_warnings(draft, manifest, source, scratch)
        # A message is read line by line, and a file's name may hold a line break.
        warnings = [" ".join(warning.splitlines()) for warning in warnings]
        manifest = manifest.model_copy(update={"warnings": tuple(warnings)})
        manifest.write(draft / MANIFEST)
        del source  # NFS cannot remove a folder whose files are still mapped.
        remove(scratch)
    for warning in warnings:
        print(f"warning: {warning}", flush=True)
    return manifest


def form_of(dataset: Dataset, like: Manifest | None) -> Form:
    if like is None or len(like.shape) == 1:
        return Form(dataset.size, dataset.fit)
    height, width, channels = like.shape
    return Form((height, width), dataset.fit, channels)


def _as_test_split(source: Source, like: Manifest) -> Source:
    found = [split for split in range(len(SPLITS)) if split in source.splits]
    if TEST not in found and len(found) != 1:
        raise CrosstrainError("the source has no test split")
    scored = source.splits == (TEST if TEST in found else found[0])
    source.splits[:] = UNUSED
    source.splits[scored] = TEST
    numbers = {name: number for number, name in enumerate(like.classes)}
    counts = zip(source.classes, class_counts(source, TEST), strict=True)
    if unknown := [name for name, count in counts if count and name not in numbers]:
        raise CrosstrainError(
            f"the model was not trained on {some_of(unknown)}; its classes are "
            f"{some_of(like.classes, 20)}"
        )
    renumber(source.labels, [numbers.get(name, 0) for name in source.classes])
    return replace(source, classes=like.classes)


def _write_splits(
    source: Source, totals: dict[str, int], form: Form, folder: Path
) -> tuple[int, ...]:
    # One pass over all splits, so that every broken image is reported at once.
    blocks = (block for name in totals for block in members(source.splits, SPLITS.index(name)))
    batches = source.rows.read(blocks, form)
    shape = _write_arrays(batches, {images_file(folder, name): n for name, n in totals.items()})
    for name, total in totals.items():
        indices = members(source.splits, SPLITS.index(name))
        labels = (source.labels[block].astype(np.int64) for block in indices)
        _write_arrays(labels, {labels_file(folder, name): total})
    if form.channels is None and source.rows.is_grey():
        for name in totals:
            _keep_first_channel(images_file(folder, name))
        return (*shape[:2], 1)
    return shape


def _write_arrays(batches: Iterable[np.ndarray], files: dict[Path, int]) -> tuple[int, ...]:
    """Fill each file with its number of rows, in turn. No batch may span two files."""
    batches, shape = iter(batches), ()
    for path, rows in files.items():
        with path.open("wb") as file:
            written = 0
            for batch in batches:
                if not written:
                    shape = batch.shape[1:]
                    _check_disk(path.parent, rows, shape, batch.itemsize)
                    header = {"descr": batch.dtype.str, "fortran_order": False}
                    np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *shape)})
                file.write(np.ascontiguousarray(batch).data)
                if (written := written + len(batch)) == rows:
                    break
            file.flush()
            os.fsync(file.fileno())
    # Lets the reader finish, and raise what it has gathered.
    assert next(batches, None) is None
    return shape


def _check_disk(folder: Path, rows: int, shape: tuple[int, ...], itemsize: int) -> None:
    size, free = rows * math.prod(shape) * itemsize, shutil.disk_usage(folder).free
    if size > free:
        raise CrosstrainError(
            f"{rows:,} examples of shape {shape} take {size / 1e9:,.1f} GB, but the disk has "
            f"{free / 1e9:,.1f} GB free; set a smaller size or a limit, or free some space"
        )


def _keep_first_channel(path: Path) -> None:
    images = np.load(path, mmap_mode="r")
    step = max(1, (1 << 20) // images[0].size)
    with replacing(path) as grey:
        planes = (images[at : at + step, ..., :1] for at in range(0, len(images), step))
        _write_arrays(planes, {grey: len(images)})
