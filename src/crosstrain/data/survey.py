"""Look at a dataset that no study describes yet, and say how one would read it."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crosstrain import events
from crosstrain.data.running_text import read_pieces
from crosstrain.data.sources.ambiguities import UnclearLayout
from crosstrain.data.sources.naming import has_idx_files, split_named
from crosstrain.data.sources.readers import Reader
from crosstrain.data.sources.source import TEST, TRAIN, VALIDATION, Form
from crosstrain.data.sources.tables.shards import FORMATS, TABLE_SUFFIXES, unread_twin
from crosstrain.data.tokenizing import Bytes
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset
from crosstrain.study.problems import validate

VALIDATION_SHARE = 0.1
_EXAMPLES_SEEN = 24
_TEXT_COLUMNS = ("text", "sentence", "review", "content", "question", "title")
Kind = Literal["images", "features", "texts", "running text"]


@dataclass(frozen=True)
class Survey:
    options: dict[str, Any]
    """The dataset's options, as a study writes them."""
    kind: Kind
    examples: int = 0
    """How many there are to train on."""
    shapes: frozenset[tuple[int, ...]] = frozenset()
    """The shapes of a few examples."""
    is_regression: bool = False
    validation: float = 0
    """The share to draw for validation: 0 where the source has that split, or too few."""


def survey(path: Path) -> Survey:
    """Find how to read the data. If there is more than one way, the error lists them."""
    if not path.exists():
        raise CrosstrainError(f"{path}: no such file or folder")
    options = _likeliest_reading(path)
    try:
        return _examined(options)
    except UnclearLayout as unclear:
        if not unclear.sure:
            raise
        events.note(f"it seems that {unclear.sure.condition}")
        return _examined(unclear.sure.options)
    except CrosstrainError as error:
        for other in _other_readings(path, options):
            with suppress(CrosstrainError):
                return _examined(other)
        raise error


def _likeliest_reading(path: Path) -> dict[str, Any]:
    if path.is_file():
        kinds = TABLE_SUFFIXES | {".npz": "npz", ".txt": "csv"}
        source = kinds.get(path.suffix.lower(), "folder")
        twin = source in FORMATS and unread_twin(path)
        both = {source: {"train": str(path), "test": str(twin)}}
        return both if twin and _has_labelled_test(both) else {source: str(path)}
    if has_idx_files(path):
        return {"idx": str(path)}
    if any(any(path.glob(f"{levels}*.parquet")) for levels in ("", "*/")):
        return {"parquet": str(path)}
    for source in ("csv", "jsonl"):
        beside = sorted(path.glob(f"*/metadata.{source}"))
        if tables := {split: str(f) for f in beside if (split := split_named(f.parent.name))}:
            return {source: tables}
    return {"folder": str(path)}


def _has_labelled_test(options: dict[str, Any]) -> bool:
    ((source, files),) = options.items()
    texts = (options | {"columns": {"text": name}} for name in _TEXT_COLUMNS)
    for dataset in (Dataset.model_validate(each) for each in (options, *texts)):
        with suppress(CrosstrainError):
            return bool(next(iter(FORMATS[source](Path(files["test"]), dataset))))
    return False


def _other_readings(path: Path, options: dict[str, Any]) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".txt":
        return [{"text": str(path), "context": 64}]
    is_table = not options.keys().isdisjoint(FORMATS)
    return [options | {"columns": {"text": name}} for name in _TEXT_COLUMNS if is_table]


def _examined(options: dict[str, Any]) -> Survey:
    dataset = validate(Dataset, options, "--data")
    if dataset.text:
        length = sum(map(len, read_pieces(dataset.text, None)))
        context = dataset.context or 1
        share = next((s for s in (VALIDATION_SHARE, 0.2) if round(s * length) > context), 0)
        windows = int((1 - dataset.split.test - share) * length) // context
        return Survey(options, "running text", windows, validation=share)
    with tempfile.TemporaryDirectory() as scratch:
        reader = Reader(dataset, Path(scratch))
        with reader.naming_origins():
            return _of_source(options, reader)


def _of_source(options: dict[str, Any], reader: Reader) -> Survey:
    tokenizer = Bytes() if reader.dataset.has_tokens else None
    try:
        source = reader.source(tokenizer)
        is_regression = any(re.fullmatch(r"-?\d*\.\d+", name) for name in source.classes)
        is_regression &= len(source.classes) > len(source.labels) / 4 and not reader.dataset.folder
    except CrosstrainError as error:
        if "objective: regression" not in str(error):
            raise
        source, is_regression = reader.source(tokenizer, is_regression=True), True
    shapes, failure = set(), None
    for index in np.unique(np.linspace(0, len(source.labels) - 1, _EXAMPLES_SEEN).astype(int)):
        try:
            (batch,) = source.rows.read([index[None]], Form())
            shapes.add(batch.shape[1:])
        except CrosstrainError as error:
            failure = error
    if failure and not shapes:
        raise failure
    examples = int((source.splits == TRAIN).sum())
    # Each class keeps an example to train on, and the test split is drawn first.
    spare = examples - (1 if is_regression else np.count_nonzero(source.class_counts(TRAIN)))
    if TEST not in source.splits:
        spare -= max(1, round(reader.dataset.split.test * examples))
    share = VALIDATION_SHARE if spare > 0 and VALIDATION not in source.splits else 0
    kind: Kind = "images" if len(min(shapes)) > 1 else "texts" if tokenizer else "features"
    return Survey(options, kind, examples, frozenset(shapes), is_regression, share)
