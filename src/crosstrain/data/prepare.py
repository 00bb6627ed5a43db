"""From a dataset as the study describes it to the arrays that `prepared` opens."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import PIL

from crosstrain import events
from crosstrain.data import checks, selection
from crosstrain.data.prepared import MANIFEST, images_file, labels_file
from crosstrain.data.sources.naming import SPLITS
from crosstrain.data.sources.readers import as_the_user_knows_it, read_source
from crosstrain.data.sources.source import (
    Form,
    Source,
    class_counts,
    indices_of,
)
from crosstrain.data.writing import drafting, write_arrays
from crosstrain.errors import CrosstrainError
from crosstrain.files import replacing
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset


def prepare(
    dataset: Dataset,
    folder: Path,
    *,
    like: Manifest | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Manifest:
    """With `like`, write only a test split, with that manifest's classes and shape.

    `confirm` is called once all is read, and keeps the folder from appearing if it fails.
    """
    with drafting(folder) as (draft, scratch):

        def tidy(text: str) -> str:
            return as_the_user_knows_it(text, dataset, scratch)

        try:
            manifest = _fill(draft, scratch, dataset, like)
        except CrosstrainError as error:
            raise type(error)(tidy(str(error))) from None
        confirm()
        # Progress is read line by line, and a file's name may hold a line break.
        warnings = tuple(" ".join(tidy(each).splitlines()) for each in manifest.warnings)
        skipped = tuple(map(tidy, manifest.skipped))
        manifest = manifest.model_copy(update={"warnings": warnings, "skipped": skipped})
        manifest.write(draft / MANIFEST)
    for warning in manifest.warnings:
        events.warn(warning)
    return manifest


def _fill(folder: Path, scratch: Path, dataset: Dataset, like: Manifest | None) -> Manifest:
    source = read_source(dataset, scratch)
    # Before the split is drawn, so that the result is that of a copy without the broken files.
    broken = source.rows.find_broken(len(source.labels)) if dataset.skip_broken else {}
    skipped = tuple(f"{source.rows.name(index)}: {cause}" for index, cause in broken.items())
    if len(broken) == len(source.labels):
        raise CrosstrainError(f"every image is broken; the first is {skipped[0]}")
    if broken:
        source = selection.without(source, list(broken))
    if like is None:
        selection.fill_missing_splits(source, dataset.split)
    else:
        source = selection.as_test_split(source, like.classes)
    selection.apply_limit(source, dataset.limit)

    counts = {name: class_counts(source, split) for split, name in enumerate(SPLITS)}
    totals = {name: int(each.sum()) for name, each in counts.items() if each.any()}
    print("preparing " + ", ".join(f"{n:,} {name}" for name, n in totals.items()), flush=True)
    shape = _write_splits(source, totals, form_of(dataset, like), folder)
    if like is not None and shape != like.shape:
        raise CrosstrainError(
            f"the examples have shape {shape}, but the model was trained on {like.shape}"
        )
    manifest = Manifest(
        classes=source.classes,
        shape=shape,
        class_counts={name: tuple(counts[name].tolist()) for name in totals},
        skipped=skipped,
        versions={"numpy": np.__version__, "pillow": PIL.__version__},
    )
    warnings = list(source.warnings)
    if like is None:
        warnings += checks.class_warnings(manifest)
        warnings += checks.overlap_warnings(folder, manifest, source, scratch)
    return manifest.model_copy(update={"warnings": tuple(warnings)})


def form_of(dataset: Dataset, like: Manifest | None) -> Form:
    if like is None or len(like.shape) == 1:
        return Form(dataset.size, dataset.fit, dataset.channels)
    height, width, channels = like.shape
    return Form((height, width), dataset.fit, channels)


def _write_splits(
    source: Source, totals: dict[str, int], form: Form, folder: Path
) -> tuple[int, ...]:
    # One pass over all splits, so that every broken image is reported at once.
    blocks = (block for name in totals for block in indices_of(source.splits, SPLITS.index(name)))
    batches = source.rows.read(blocks, form)
    shape = write_arrays(batches, {images_file(folder, name): n for name, n in totals.items()})
    for name, total in totals.items():
        indices = indices_of(source.splits, SPLITS.index(name))
        labels = (source.labels[block].astype(np.int64) for block in indices)
        write_arrays(labels, {labels_file(folder, name): total})
    if form.channels is None and source.rows.is_grey():
        for name in totals:
            _keep_first_channel(images_file(folder, name))
        return (*shape[:2], 1)
    return shape


def _keep_first_channel(path: Path) -> None:
    images = np.load(path, mmap_mode="r")
    step = max(1, (1 << 20) // images[0].size)
    with replacing(path) as grey:
        planes = (images[at : at + step, ..., :1] for at in range(0, len(images), step))
        write_arrays(planes, {grey: len(images)})
