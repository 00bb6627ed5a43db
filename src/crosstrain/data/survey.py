"""Look at a dataset that no study describes yet, and say how one would read it."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crosstrain import events
from crosstrain.data.running_text import read_pieces
from crosstrain.data.selection import fill_missing_splits
from crosstrain.data.sources.ambiguities import UnclearLayout
from crosstrain.data.sources.masks import find_masks
from crosstrain.data.sources.naming import (
    has_idx_files,
    is_image_name,
    is_junk,
    split_hinted,
    split_named,
)
from crosstrain.data.sources.readers import Reader
from crosstrain.data.sources.source import TEST, TRAIN, VALIDATION, Form, Source
from crosstrain.data.sources.tables.shards import FORMATS, TABLE_SUFFIXES, open_tables, unread_twin
from crosstrain.data.sources.tables.table import MissingColumns
from crosstrain.data.table_survey import TableReading, guess_reading
from crosstrain.data.tokenizing import Bytes
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset, Split
from crosstrain.study.experiments import ObjectiveName
from crosstrain.study.problems import validate

VALIDATION_SHARE = 0.1
_EXAMPLES_SEEN = 24
Kind = Literal["images", "masks", "features", "texts", "pairs", "running text"]


@dataclass(frozen=True)
class Survey:
    options: dict[str, Any]
    """The dataset's options, as a study writes them."""
    kind: Kind
    examples: int = 0
    """How many there are to train on."""
    shapes: frozenset[tuple[int, ...]] = frozenset()
    """The shapes of a few examples."""
    objective: ObjectiveName = "classification"
    validation: float = 0
    """The share to draw for validation: 0 where the source has that split, or too few."""
    targets: tuple[float, float] = (0, 1)
    """The mean and the deviation of a regression's training targets."""
    remarks: tuple[str, ...] = ()
    """What was guessed, and how else the data could be read."""


def survey(path: Path) -> Survey:
    """Find how to read the data. If there is more than one way, the error lists them."""
    if not path.exists():
        raise CrosstrainError(f"{path}: no such file or folder")
    options = _likeliest_reading(path)
    try:
        found = _examined(options) if options.keys().isdisjoint(FORMATS) else _of_table(options)
        for remark in found.remarks:
            events.note(remark)
        return found
    except UnclearLayout as unclear:
        if not unclear.sure:
            raise
        events.note(f"it seems that {unclear.sure.condition}")
        return _examined(unclear.sure.options)
    except CrosstrainError as error:
        if path.suffix.lower() == ".txt":
            with suppress(CrosstrainError):
                return _examined({"text": str(path), "context": 64})
        raise error


def _likeliest_reading(path: Path) -> dict[str, Any]:
    if path.is_file():
        kinds = TABLE_SUFFIXES | {".npz": "npz", ".txt": "csv"}
        return {kinds.get(path.suffix.lower(), "folder"): str(path)}
    if has_idx_files(path):
        return {"idx": str(path)}
    if any(any(path.glob(f"{levels}*.parquet")) for levels in ("", "*/")):
        return {"parquet": str(path)}
    for source in ("csv", "jsonl"):
        beside = sorted(path.glob(f"*/metadata.{source}"))
        if tables := {split: str(f) for f in beside if (split := split_named(f.parent.name))}:
            return {source: tables}
    files = [each for each in path.iterdir() if not is_junk(each.name)]
    if not any(each.is_dir() or is_image_name(each.name) for each in files):
        found = [each for each in files if each.suffix.lower() in TABLE_SUFFIXES]
        found = [each for each in found if split_hinted(each.stem) == "train"] or found
        if len(found) == 1:
            return _likeliest_reading(found[0])
    return find_masks(path) or {"folder": str(path)}


def _of_table(options: dict[str, Any]) -> Survey:
    """A table lists images if it reads so. Otherwise its columns are guessed."""
    dataset = validate(Dataset, options, "--data")
    source, path = dataset.source, dataset.path
    tables = [
        t for s, part in dataset.parts.items() for t in open_tables(Path(str(part.path)), part, s)
    ]
    if twin := path and path.is_file() and unread_twin(path):
        tables += open_tables(twin, dataset, "test")
    guess, failure = None, None
    try:
        # Prose has commas too, so a .txt is a table only if it lists images.
        if not (path and path.suffix.lower() == ".txt"):
            guess = guess_reading(
                *([t for t in tables if (t.split == "test") == x] for x in (False, True))
            )
    except CrosstrainError as error:
        failure = error
    readings = [TableReading({}, "classification", ())]
    if guess:
        label = {"columns": {"label": guess.options["columns"]["label"]}}
        if guess.objective == "multi_label":
            readings = [TableReading(label, guess.objective, ())]
        readings += [guess] if guess.options["columns"].keys() - {"label", "split"} else []
    for reading in readings:
        both = {source: {"train": str(path), "test": str(twin)}} | reading.options
        try:
            whole = both if twin and _has_labels(twin, both) else options | reading.options
            return replace(_examined(whole, reading.objective), remarks=reading.remarks)
        except CrosstrainError as error:
            last = error
    if isinstance(last, MissingColumns) and not failure and len(readings) == 1:
        raise CrosstrainError(
            f"{last}. `init` cannot tell which they are, so run it without --data, and put them in "
            "the study that it writes"
        )
    raise failure or last


def _has_labels(file: Path, options: dict[str, Any]) -> bool:
    dataset = validate(Dataset, options, "--data")
    with suppress(CrosstrainError):
        rows = FORMATS[dataset.source](file, dataset, "test", takes_lists=True)
        return any(label not in ("", "-1") for row in rows for label in row.labels)
    return False


def _examined(options: dict[str, Any], objective: ObjectiveName = "classification") -> Survey:
    dataset = validate(Dataset, options, "--data")
    if dataset.text:
        length = sum(map(len, read_pieces(dataset.text, None)))
        context = dataset.context or 1
        share = next((s for s in (VALIDATION_SHARE, 0.2) if round(s * length) > context), 0)
        windows = int((1 - dataset.split.test - share) * length) // context
        return Survey(options, "running text", windows, validation=share)
    with tempfile.TemporaryDirectory() as scratch:
        reader = Reader(dataset, Path(scratch), objective)
        with reader.naming_origins():
            return _of_source(options, reader, _source_of(reader))


def _source_of(reader: Reader) -> Source:
    """Read the source, and make the reader's objective regression if its labels call for that."""
    dataset = reader.dataset
    if dataset.masks:
        from crosstrain.data.masked import masked_source

        return masked_source(reader)[0]
    tokenizer = Bytes() if dataset.has_tokens else None
    try:
        source = reader.source(tokenizer)
        has_fractions = any(re.fullmatch(r"-?\d*\.\d+", name) for name in source.classes)
        if dataset.folder or not has_fractions or len(source.classes) <= len(source.labels) / 4:
            return source
    except CrosstrainError as error:
        if "objective: regression" not in str(error):
            raise
    reader.objective = "regression"
    return reader.source(tokenizer)


def _of_source(options: dict[str, Any], reader: Reader, source: Source) -> Survey:
    dataset, shapes, failure = reader.dataset, set(), None
    form = Form(encoding=source.rows.fit(lambda: source.indices(TRAIN)))
    for index in np.unique(np.linspace(0, len(source.labels) - 1, _EXAMPLES_SEEN).astype(int)):
        try:
            (batch,) = source.rows.read([index[None]], form)
            shapes.add(batch.shape[1:])
        except CrosstrainError as error:
            failure = error
    if failure and not shapes:
        raise failure
    examples = int((source.splits == TRAIN).sum())
    # Each class keeps an example to train on, and the test split is drawn first.
    spare = examples - np.count_nonzero(source.class_counts(TRAIN))
    if TEST not in source.splits:
        spare -= max(1, round(dataset.split.test * examples))
    share = VALIDATION_SHARE if spare > 0 and VALIDATION not in source.splits else 0
    kind: Kind = "images" if len(min(shapes)) > 1 else "features"
    if dataset.masks or dataset.has_tokens:
        kind = "masks" if dataset.masks else "pairs" if len(dataset.columns.texts) > 1 else "texts"
    found = Survey(options, kind, examples, frozenset(shapes), reader.objective, share)
    if not (source.targets and reader.objective == "regression"):
        return found
    fill_missing_splits(source, Split(validation=share))
    targets = source.targets.values[source.splits == TRAIN].astype(np.float64)
    return replace(found, targets=(float(targets.mean()), float(targets.std())))
