"""Find the files of a table, the split that each is of, and those whose labels are withheld."""

import glob
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from crosstrain.data.sources.naming import is_junk, split_hinted
from crosstrain.data.sources.tables.csv_file import CsvFile
from crosstrain.data.sources.tables.table import MissingColumns, Table
from crosstrain.data.sources.tables.typed_files import JsonLinesFile, ParquetFile
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

TABLE_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".parquet": "parquet"}
FORMATS: dict[str, type[Table]] = {"csv": CsvFile, "jsonl": JsonLinesFile, "parquet": ParquetFile}


def shards_of(path: Path, source: str) -> list[Path]:
    """`path` is a file, a folder of them or a glob."""
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**/*.{source}" if path.is_dir() else str(path)
    found = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207 (it may be absolute)
    return [each for each in found if each.is_file() and not is_junk(each.name)]


def open_tables(
    path: Path, dataset: Dataset, split: str = "", *, takes_lists: bool = True
) -> list[Table]:
    """Shards that are named for different splits are those splits, and are never pooled.

    A digest serves every objective, so by default any label passes.
    """
    if not (files := shards_of(path, dataset.source)):
        raise CrosstrainError(f"{path}: holds no .{dataset.source} file")
    named = [split_hinted(file.stem) or split_hinted(file.parent.name) for file in files]
    if split or len(set(named)) == 1 or dataset.columns.split:
        named = [split] * len(files)
    elif None in named:
        raise CrosstrainError(
            f"{files[named.index(None)]}: other shards are named for splits, and this one is not; "
            f"give each split its own, as in `{dataset.source}: {{train: GLOB, test: GLOB}}`"
        )
    kind = FORMATS[dataset.source]
    pairs = zip(files, named, strict=True)
    return [kind(file, dataset, own or "", takes_lists=takes_lists) for file, own in pairs]


def unread_twin(file: Path) -> Path | None:
    """Find the test table that lies beside a training one."""
    folder = file.parent
    if _is_for_training(file.name):
        twin = file.with_name(file.name.replace("train", "test"))
    elif _is_for_training(folder.name):
        twin = folder.with_name(folder.name.replace("train", "test")) / file.name
    else:
        return None
    return twin if twin.is_file() else None


def _is_for_training(name: str) -> bool:
    return split_hinted(name) == "train" and "train" in name


def withheld(tables: Sequence[Table], *, may_skip: bool) -> list[Table]:
    """List the shards of each split that has no labels, as in GLUE, or refuse them."""
    training, found = [table for table in tables if table.split == "train"], []
    for split in ("validation", "test") if training else ():
        shards = [table for table in tables if table.split == split]
        if not (shards and _lack_labels(shards, training)):
            continue
        if not may_skip:
            next(iter(shards[0]))  # A missing column or an empty cell has a more exact message.
            raise CrosstrainError(
                f"{shards[0].file}: every label stands for none, as in a test split whose answers "
                "are withheld; leave this file out"
            )
        found += shards
    return found


def _lack_labels(shards: Sequence[Table], training: Sequence[Table]) -> bool:
    found = set()
    for label in chain.from_iterable(map(_labels, shards)):
        if label.lower() not in ("", "nan", "-1"):
            return False
        found.add(label)
    # Training may have a class that is called -1 or nan.
    trained = chain.from_iterable(map(_labels, training)) if any(found) else ()
    return bool(found) and found.isdisjoint(filter(None, trained))


def _labels(table: Table) -> Iterator[str]:
    """Yield the labels, with -1.0 as -1, or one empty label if there is no such column."""
    with table.reading():
        try:
            for _, cells in table.records():
                labels = (str(cells.get(name, "")) for name in table.roles.labels)
                yield from ("-1" if re.fullmatch(r"-1(\.0*)?", each) else each for each in labels)
        except MissingColumns:
            # This fails in turn if the inputs are missing too.
            next(iter(type(table)(table.file, table.dataset, table.split, is_labelled=False)))
            yield ""
