"""Read JSON Lines and Parquet, whose cells have types."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from crosstrain.data.sources.tables.columns import Cell, Number
from crosstrain.data.sources.tables.table import Table
from crosstrain.errors import CrosstrainError

_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 1 << 20


class _TypedTable(Table):
    def cells_of(self, line: int, record: Mapping[str, Any], is_first: bool) -> dict[str, Cell]:
        values = {name.strip().lower(): value for name, value in record.items()}
        if is_first:
            self.choose_roles({name: _cell(value) for name, value in values.items()})
        used = dict.fromkeys(self.roles.names)
        for name in used:
            if isinstance(values.get(name), list):
                raise self.error(line, f"the {name} is a list; give each row one value there")
        return {
            name: value if name == self.wanted.text and isinstance(value, str) else _cell(value)
            for name, value in values.items()
            if is_first or name in used
        }


def _cell(value: Any) -> Cell:
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        # This is how Hugging Face stores an image.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, float | Decimal):
        return Number(value)
    return value if isinstance(value, bytes) else "" if value is None else str(value).strip()


class JsonLinesFile(_TypedTable):
    def records(self) -> Iterator[tuple[int, dict[str, Cell]]]:
        self.refuse_other_formats()
        with self.file.open(encoding=self.dataset.encoding or "utf-8") as file:
            lines = ((n, line.lstrip("\ufeff")) for n, line in enumerate(file, 1) if line.strip())
            for count, (number, line) in enumerate(lines):
                record = None
                with suppress(ValueError, RecursionError):
                    record = json.loads(line)
                if not isinstance(record, dict):
                    raise self.error(number, "not a JSON object; JSON Lines has one on each line")
                yield number, self.cells_of(number, record, not count)


class ParquetFile(_TypedTable):
    unit = "row"

    def records(self) -> Iterator[tuple[int, dict[str, Cell]]]:
        # Arrow's own allocator keeps freed pages, more of them the longer the file is.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        import pyarrow
        from pyarrow import parquet

        self.refuse_other_formats()
        try:
            # Without a buffer it would read each group of rows whole.
            with parquet.ParquetFile(
                self.file, buffer_size=_BUFFER_BYTES, pre_buffer=False
            ) as file:
                self._classes = _class_names(file.schema_arrow.metadata or {})
                batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
                for number, record in enumerate((e for b in batches for e in b.to_pylist()), 1):
                    yield number, self.cells_of(number, record, number == 1)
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
    return {
        column.lower(): feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
