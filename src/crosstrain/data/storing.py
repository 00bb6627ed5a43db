"""Write a source's examples into the files of its splits."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from crosstrain.data.prepared import READERS, field_file
from crosstrain.data.sources.naming import SPLITS
from crosstrain.data.sources.source import Form, Source, in_batches, in_blocks
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.data.writing import write_arrays
from crosstrain.files import replacing
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset


def versions_of(tokenizer: Tokenizer | None) -> dict[str, str]:
    libraries = ["numpy"]
    if tokenizer is None:
        libraries.append("pillow")
    elif tokenizer.vocabulary.sha256:
        libraries.append("tokenizers")
    return {name: version(name) for name in libraries} | {"readers": str(READERS)}


def form_of(dataset: Dataset, like: Manifest | None) -> Form:
    form = Form(
        dataset.size, dataset.fit, dataset.channels, dataset.pixel_range, dataset.background
    )
    if like is None or len(like.shape) == 1:
        return replace(form, encoding=like.encoding if like else None)
    height, width, channels = like.shape
    return replace(form, size=(height, width), channels=channels, stored=like.floats or "bytes")


def write_splits(
    source: Source, totals: dict[str, int], form: Form, folder: Path
) -> tuple[int, ...]:
    # One pass over all splits, so that every broken image is reported at once.
    blocks = (block for name in totals for block in source.indices(SPLITS.index(name)))
    batches = source.rows.read(blocks, form)
    shape = write_arrays(batches, {field_file(folder, name): n for name, n in totals.items()})
    for name, total in totals.items():
        for field, read in source.fields.items():
            values = map(read, in_batches(source.indices(SPLITS.index(name))))
            write_arrays(values, {field_file(folder, name, field): total})
    if form.channels is None and source.rows.is_grey:
        for name in totals:
            _keep_first_channel(field_file(folder, name))
        return (*shape[:2], 1)
    return shape


def _keep_first_channel(path: Path) -> None:
    images = np.load(path, mmap_mode="r")
    with replacing(path) as grey:
        planes = (block[..., :1] for _, block in in_blocks(images, (1 << 20) // images[0].size))
        write_arrays(planes, {grey: len(images)})
