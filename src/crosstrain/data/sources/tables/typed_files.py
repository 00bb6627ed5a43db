"""Read JSON Lines and Parquet, whose cells have types."""

import json
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from crosstrain.data.sources.tables.columns import Cell, Listed, Number
from crosstrain.data.sources.tables.table import Table
from crosstrain.errors import CrosstrainError

_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 1 << 20


class _TypedTable(Table):
    @abstractmethod
    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row's number and its values."""

    def records(self) -> Iterator[tuple[int, dict[str, Cell]]]:
        self.refuse_other_formats()
        for count, (number, record) in enumerate(self.objects()):
            yield number, self.cells_of(record if count else self.completed(record), not count)

    def all_cells(self) -> Iterator[dict[str, Cell]]:
        for _, record in self.objects():
            yield {name.strip(): _cell(value) for name, value in record.items()}

    def completed(self, first: dict[str, Any]) -> dict[str, Any]:
        return first

    def cells_of(self, record: Mapping[str, Any], is_first: bool) -> dict[str, Cell]:
        values = {name.strip().lower(): value for name, value in record.items()}
        if is_first:
            self.choose_roles({name: _cell(value) for name, value in values.items()})
        used = dict.fromkeys(self.roles.names)
        return {
            name: value if name in self.wanted.texts and isinstance(value, str) else _cell(value)
            for name, value in values.items()
            if is_first or name in used
        }


def _cell(value: Any) -> Cell:
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        # This is how Hugging Face stores an image.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, float | Decimal):
        return Number(value)
    if isinstance(value, list):
        return Listed(json.dumps(value, ensure_ascii=False, default=str))
    return value if isinstance(value, bytes) else "" if value is None else str(value).strip()


class JsonLinesFile(_TypedTable):
    def completed(self, first: dict[str, Any]) -> dict[str, Any]:
        """Writers leave out the key of an empty cell, so a column may first appear further down."""
        absent = {*self.wanted.numbers, *self.wanted.categories}
        found: dict[str, Any] = {}
        for _, record in self.objects() if absent else ():
            found |= dict.fromkeys(absent & {name.strip().lower() for name in record})
            if len(found) == len(absent):
                break
        return found | first

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self.file.open(encoding=self.dataset.encoding or "utf-8") as file:
            lines = ((n, line.lstrip("\ufeff")) for n, line in enumerate(file, 1) if line.strip())
            for number, line in lines:
                record = None
                with suppress(ValueError, RecursionError):
                    record = json.loads(line)
                if not isinstance(record, dict):
                    raise self.error(number, "not a JSON object; JSON Lines has one on each line")
                yield number, record


class ParquetFile(_TypedTable):
    unit = "row"

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        # Arrow's own allocator keeps freed pages, more of them the longer the file is.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        import pyarrow
        from pyarrow import parquet

        try:
            # Without a buffer it would read each group of rows whole.
            with parquet.ParquetFile(
                self.file, buffer_size=_BUFFER_BYTES, pre_buffer=False
            ) as file:
                self._classes = _class_names(file.schema_arrow.metadata or {})
                batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
                yield from enumerate((each for batch in batches for each in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            cause = str(error).partition("\n")[0]
            raise CrosstrainError(
                f"{self.file}: not a whole Parquet file ({cause}); if it is a Git LFS pointer, "
                "run git lfs pull"
            ) from None

    def label(self, line: int, column: str, cell: Cell) -> str:
        number, names = super().label(line, column, cell), self._classes.get(column)
        if names is None:
            return number
        if isinstance(cell, Listed):
            return json.dumps([self.label(line, column, str(each)) for each in json.loads(cell)])
        if not (number.isdecimal() and int(number) < len(names)):
            raise self.error(
                line,
                f"the label is {number or 'empty'}, which stands for none, as in a test split "
                "whose answers are withheld; leave this file out",
            )
        return names[int(number)]


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face stores a class as a number, and the names beside the schema."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    found = {}
    for column, feature in features.items():
        # A list of classes wraps its element's description, in one of two ways.
        feature = feature[0] if isinstance(feature, list) and feature else feature
        if isinstance(feature, dict) and "names" in (element := feature.get("feature", feature)):
            found[column.lower()] = element["names"]
    return found
