"""The `csv` source: tables whose rows are image files, texts or feature vectors."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crosstrain.data.sources.blobs import Blobs, write_blobs
from crosstrain.data.sources.csv_listing import CsvListing
from crosstrain.data.sources.csv_table import CsvTable
from crosstrain.data.sources.images import source_of_files
from crosstrain.data.sources.source import Form, Labelling, Source, Targets
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.errors import naming
from crosstrain.study.datasets import MAX_TOKENS, Dataset

_ROWS_AT_ONCE = 256


def read_tables(
    tables: Sequence[CsvTable],
    dataset: Dataset,
    scratch: Path,
    within: Path | None,
    tokenizer: Tokenizer | None,
    is_regression: bool,
) -> Source:
    if tokenizer or dataset.columns.features:
        rows = TableRows(tables, tokenizer, dataset.max_tokens or MAX_TOKENS)
        source = rows.store(scratch / "rows", is_regression)
    else:
        images = (image for table in tables for image in CsvListing(table, within=within))
        source = source_of_files(
            (e._replace(label="") if is_regression else e for e in images), scratch
        )
    warnings = tuple(each for table in tables for each in table.warnings)
    if not is_regression:
        return replace(source, warnings=warnings)
    numbers = (x for table in tables for row in table for x in table.numbers(row.line, row.labels))
    values = np.fromiter(numbers, np.float32).reshape(len(source.labels), -1)
    return replace(source, warnings=warnings, targets=Targets(dataset.columns.label, values))


@dataclass
class TableRows:
    """It holds texts or, without a tokenizer, feature vectors."""

    tables: Sequence[CsvTable]
    tokenizer: Tokenizer | None
    length: int

    def store(self, stem: Path, is_regression: bool) -> Source:
        labelling, self._lines, self._starts = Labelling(), array("I"), list[int]()

        def blobs() -> Iterator[bytes]:
            for table in self.tables:
                self._starts.append(len(self._lines))
                for row in table:
                    labelling.add(row.split, "" if is_regression else row.class_name)
                    self._lines.append(row.line)
                    if self.tokenizer:
                        yield row.inputs[0].encode()
                    else:
                        yield array("f", table.numbers(row.line, row.inputs)).tobytes()

        write_blobs(stem, blobs())
        self._stored = Blobs(stem)
        return labelling.source(self)

    def name(self, index: int) -> str:
        table = self.tables[bisect_right(self._starts, index) - 1]
        return f"{table.file}: line {self._lines[index]}"

    def find_broken(self, count: int) -> dict[int, str]:
        return {}

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        for block in blocks:
            for start in range(0, len(block), _ROWS_AT_ONCE):
                yield np.stack([self._example(i) for i in block[start : start + _ROWS_AT_ONCE]])

    def is_grey(self) -> bool:
        return False

    def _example(self, index: int) -> np.ndarray:
        if self.tokenizer is None:
            return np.frombuffer(self._stored[index], np.float32)
        with naming(self.name(index)):
            return self.tokenizer.row(self._stored[index].decode(), self.length)
