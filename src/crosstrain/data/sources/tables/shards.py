"""Find the files of a table, and the split that each is of."""

import glob
from pathlib import Path

from crosstrain.data.sources.naming import is_junk, split_hinted
from crosstrain.data.sources.tables.csv_file import CsvFile
from crosstrain.data.sources.tables.table import Table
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


def open_tables(path: Path, dataset: Dataset, split: str = "") -> list[Table]:
    """Shards that are named for different splits are those splits, and are never pooled."""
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
    return [kind(file, dataset, own or "") for file, own in zip(files, named, strict=True)]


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
