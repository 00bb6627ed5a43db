"""Keep the rows of tables that have their inputs in them, and read them in any order."""

import json
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from crosstrain.data.sources.blobs import Blobs, store_examples
from crosstrain.data.sources.images import ImageRows
from crosstrain.data.sources.source import Form, Rows, Source, in_batches
from crosstrain.data.sources.tables.table import Row, Table
from crosstrain.data.tokenizing import Text, Tokenizer
from crosstrain.errors import naming
from crosstrain.graph.graph import TOKEN_TYPES
from crosstrain.study.datasets import MAX_TOKENS


class StoredRows(ABC):
    """Each row's inputs as a blob on disk, and its place in its table."""

    stored: Blobs
    stem: Path

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, self.dataset = tables, tables[0].dataset
        self._lines, self._starts = array("I"), list[int]()

    @abstractmethod
    def blob(self, table: Table, row: Row) -> bytes: ...

    def store(self, stem: Path, has_classes: bool) -> Source:
        def rows(stored: Blobs) -> Rows:
            self.stored, self.stem = stored, stem
            return self if isinstance(self, Rows) else ImageRows(stored.__getitem__, self.name)

        return store_examples(self._examples(has_classes), stem, rows)

    def name(self, index: int) -> str:
        table = self.tables[bisect_right(self._starts, index) - 1]
        return table.place(self._lines[index])

    def _examples(self, has_classes: bool) -> Iterator[tuple[str, str, bytes]]:
        for table in self.tables:
            self._starts.append(len(self._lines))
            for row in table:
                self._lines.append(row.line)
                yield row.split, row.class_name if has_classes else "", self.blob(table, row)


class EmbeddedImages(StoredRows):
    def blob(self, table: Table, row: Row) -> bytes:
        return row.inputs[0] if isinstance(row.inputs[0], bytes) else b""


class TextRows(StoredRows, Rows):
    def __init__(self, tables: Sequence[Table], tokenizer: Tokenizer) -> None:
        super().__init__(tables)
        self._tokenizer = tokenizer

    @property
    def fields(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        if not self._tokenizer.describe(self.dataset).has_types:
            return {}
        return {TOKEN_TYPES: lambda indices: self._encoded(indices, self._tokenizer.types)}

    def blob(self, table: Table, row: Row) -> bytes:
        if any(isinstance(each, bytes) for each in row.inputs):
            raise table.error(row.line, "the text is stored as bytes; store it as a string")
        return json.dumps(row.inputs, ensure_ascii=False).encode()

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        return (self._encoded(indices, self._tokenizer.row) for indices in in_batches(blocks))

    def _encoded(self, indices: np.ndarray, how: Callable[[Text, int], np.ndarray]) -> np.ndarray:
        rows = np.empty((len(indices), self.dataset.max_tokens or MAX_TOKENS), np.int32)
        for row, index in zip(rows, indices, strict=True):
            first, *second = json.loads(self.stored[index])
            with naming(self.name(index)):
                row[:] = how((first, second[0]) if second else first, len(row))
        return rows
