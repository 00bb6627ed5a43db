"""Read new examples for prediction, exactly as a dataset's own were prepared."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.data.running_text import read_pieces
from crosstrain.data.sources.arrays import ArrayRows, ExampleArray, Named
from crosstrain.data.sources.decoding import Broken, decode
from crosstrain.data.sources.folders import FolderListing
from crosstrain.data.sources.images import describe_broken, image_files
from crosstrain.data.sources.naming import canonical, some_of
from crosstrain.data.sources.npz import array_names, map_arrays, map_npy
from crosstrain.data.sources.source import Form, Rows
from crosstrain.data.sources.tables.features import FeatureRows
from crosstrain.data.sources.tables.numbers import Numbers
from crosstrain.data.sources.tables.shards import FORMATS, TABLE_SUFFIXES
from crosstrain.data.sources.tables.table import Table
from crosstrain.data.storing import form_of
from crosstrain.data.tokenizing import Text, Tokenizer
from crosstrain.errors import CrosstrainError, naming
from crosstrain.graph.graph import INPUTS, TOKEN_TYPES, Fields
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset
from crosstrain.wording import counted


def read_inputs(
    inputs: list[str],
    dataset: Dataset,
    manifest: Manifest,
    tokenizer: Tokenizer | None = None,
    *,
    skips_broken: bool = False,
) -> Iterator[tuple[str, Fields]]:
    """Yield each example's name and fields. A model of texts needs its `tokenizer`."""
    if not (tokenizer and manifest.vocabulary):
        found = read_unlabelled(
            list(map(Path, inputs)), dataset, manifest, skips_broken=skips_broken
        )
        yield from ((name, {INPUTS: example}) for name, example in found)
        return
    for text in _texts(inputs, dataset):
        name, row = _tokenized(text, tokenizer, length := manifest.shape[0])
        has_types = manifest.vocabulary.has_types
        yield (
            name,
            {INPUTS: row} | ({TOKEN_TYPES: tokenizer.types(text, length)} if has_types else {}),
        )


def read_unlabelled(
    paths: list[Path], dataset: Dataset, manifest: Manifest, *, skips_broken: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a name and an example of `manifest.shape` for each image or row of an array."""
    for path in paths:
        if not path.exists():
            raise CrosstrainError(f"{path}: no such file or folder")
    with tempfile.TemporaryDirectory() as scratch:
        for rows, count in _sources(paths, dataset, manifest, Path(scratch)):
            form, indices = form_of(dataset, manifest), np.arange(count)
            indices = np.delete(indices, _broken(rows, count, form, skips_broken))
            batches = rows.read([indices], form) if len(indices) else ()
            examples = (each for batch in batches for each in batch)
            for index, example in zip(indices.tolist(), examples, strict=True):
                if example.shape != manifest.shape:
                    raise CrosstrainError(
                        f"{rows.name(index)}: has shape {example.shape}, but the model was trained "
                        f"on {manifest.shape}"
                    )
                if manifest.floats and example.dtype == np.uint8:
                    example = example / np.float32(255)
                yield rows.name(index), example
            for warning in rows.warnings(trains=False) if manifest.encoding else ():
                events.warn(warning)


def _broken(rows: Rows, count: int, form: Form, skips: bool) -> list[int]:
    broken = rows.find_broken(count, form)
    lines = list(describe_broken({rows.name(index): cause for index, cause in broken.items()}))
    if broken and not skips:
        advice = f"{counted(len(broken), 'broken image')}; to leave them out, add --skip-broken"
        raise CrosstrainError("\n".join([*lines, advice]))
    for line in lines:
        events.warn(f"left out {line}")
    return list(broken)


def own_sizes(
    paths: list[Path], dataset: Dataset, manifest: Manifest
) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Give the height and width, by name, of each readable image file, and of each array's rows."""
    files: dict[str, tuple[int, ...]] = {}
    arrays: dict[str, tuple[int, ...]] = {}
    for path in paths:
        if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
            with tempfile.TemporaryDirectory() as scratch:
                [(rows, count)] = _sources([path], dataset, manifest, Path(scratch))
                form = replace(form_of(dataset, manifest), size=None)
                for first in rows.read([np.arange(1)], form) if count else ():
                    arrays |= {rows.name(index): first.shape[1:3] for index in range(count)}
            continue
        for file in FolderListing(path).images_under(str(path)) if path.is_dir() else [str(path)]:
            if not isinstance(pixels := decode(file), Broken):
                files[canonical(file)] = pixels.shape[:2]
    return files, arrays


def _texts(inputs: list[str], dataset: Dataset) -> Iterator[Text]:
    """An input is a table, a file with a text on each line, or else a text itself.

    A pair is two inputs in a row, or one input or line with a tab between its texts.
    """
    is_paired, left = len(dataset.columns.texts) > 1, iter(inputs)
    for given in left:
        if not _is_file(given):
            lines = [f"{given}\t{next(left, '')}" if is_paired and "\t" not in given else given]
        elif Path(given).suffix.lower() in TABLE_SUFFIXES:
            rows = _table(Path(given), dataset)
            yield from (row.inputs if is_paired else row.inputs[0] for row in rows)
            continue
        else:
            lines = [line for line in read_prompt(given, dataset).split("\n") if line.strip()]
        yield from map(_pair, lines) if is_paired else lines


def _pair(line: str) -> tuple[str, str]:
    first, _, second = line.partition("\t")
    if not (first.strip() and second.strip()) or "\t" in second:
        raise CrosstrainError(
            f'"{first[:40]}": the model takes a pair of texts; give them as two arguments, with '
            "one tab between them, or in a table"
        )
    return first, second


def _tokenized(text: Text, tokenizer: Tokenizer, length: int) -> tuple[str, np.ndarray]:
    name = text if isinstance(text, str) else " | ".join(text)
    if not name.strip():
        raise CrosstrainError("a text is empty")
    with naming(f'"{name[:40]}"'):
        return name, tokenizer.row(text, length)


def read_prompt(given: str, dataset: Dataset) -> str:
    return "".join(read_pieces(Path(given), dataset.encoding)) if _is_file(given) else given


def _table(file: Path, dataset: Dataset) -> Table:
    source = TABLE_SUFFIXES[file.suffix.lower()]
    own = dataset.model_copy(update={dataset.source: None} | {source: file})
    return FORMATS[source](file, own, "test", is_labelled=False)


def _is_file(given: str) -> bool:
    """A mistyped name must not pass for a text."""
    if os.path.isfile(given):  # noqa: PTH113 (Path fails on a long text)
        return True
    if re.fullmatch(r"(?i)\S+\.(txt|md|csv|tsv|jsonl|parquet)", given):
        raise CrosstrainError(f"{given}: no such file")
    return False


def _sources(
    paths: list[Path], dataset: Dataset, manifest: Manifest, scratch: Path
) -> Iterator[tuple[Rows, int]]:
    # Neighbouring images are read together, so that the broken ones are listed at once.
    images: list[str] = []
    for path in paths:
        if dataset.columns.vector and path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
            rows = FeatureRows(Numbers([_table(path, dataset)]))
            yield rows, len(rows.store(scratch / uuid.uuid4().hex, has_classes=False).labels)
        elif manifest.encoding:
            raise CrosstrainError(
                f"{path}: the model takes rows of a table; give a CSV, Parquet or JSON Lines file "
                f"with the columns {some_of(dataset.columns.vector, 10)}"
            )
        elif path.is_dir():
            if not (found := list(FolderListing(path).images_under(str(path)))):
                raise CrosstrainError(f"{path}: holds no images")
            images += found
        elif path.suffix.lower() in (".npy", ".npz"):
            yield from _images(images)
            images = []
            array = _as_batch(_array(path, scratch), manifest.shape)
            yield ArrayRows([ExampleArray.of(array, dataset.pixel_range)]), len(array.values)
        else:
            images.append(str(path))
    yield from _images(images)


def _images(paths: list[str]) -> Iterator[tuple[Rows, int]]:
    if paths:
        yield image_files(paths.__getitem__), len(paths)


def _array(path: Path, scratch: Path) -> Named:
    if path.suffix.lower() == ".npy":
        return map_npy(path, str(path))
    names = array_names(path)
    usual = [name for wanted in ("x_test", "x") for name in names if name.lower() == wanted]
    if not usual and len(names) != 1:
        raise CrosstrainError(
            f"{path}: expected one array, or one called x or x_test; it holds {some_of(names)}"
        )
    name = (usual or names)[0]
    return Named(str(path), map_arrays(path, [name], scratch)[name].values)


def _as_batch(array: Named, shape: tuple[int, ...]) -> Named:
    """An array may also be a single example."""
    found = array.values.shape
    if len(shape) == 1:
        is_single = len(found) == 1
    else:
        has_channels = len(found) == 3 and (found[2] in (1, 3) or found[0] == shape[2] > 1)
        is_flat = len(found) == 2 and found[1] == np.prod(shape)
        is_single = (len(found) == 2 and not is_flat) or has_channels or found == shape
        # Series of three measurements have the shape of one colour image.
        is_single &= (*found[1:], 1) != shape or found == shape
    return Named(array.name, array.values[None]) if is_single else array
