"""Make a source of tables, whose rows are images, texts or feature vectors."""

from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crosstrain.data.sources.blobs import Blobs, write_blobs
from crosstrain.data.sources.images import ImageRows, source_of_files
from crosstrain.data.sources.source import TEST, Form, Labelling, Source, Targets
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.numbers import Numbers
from crosstrain.data.sources.tables.shards import unread_twin
from crosstrain.data.sources.tables.table import Table
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.errors import naming
from crosstrain.study.datasets import MAX_TOKENS, Dataset

_ROWS_AT_ONCE = 256


def read_tables(
    listings: Mapping[Table, TableListing],
    dataset: Dataset,
    scratch: Path,
    tokenizer: Tokenizer | None,
    is_regression: bool,
    left_out: Collection[Path] = (),
) -> Source:
    """`left_out` are the files that were found to have no labels."""
    tables = list(listings)
    numbers = Numbers(tables, has_targets=is_regression)
    if tables[0].lists_files:
        images = (image for listing in listings.values() for image in listing)
        images = (each._replace(label="") if is_regression else each for each in images)
        source = source_of_files(images, scratch)
    else:
        rows = TableRows(tables, numbers, tokenizer, dataset.max_tokens or MAX_TOKENS)
        source = rows.store(scratch / "rows", is_regression)
    warnings = tuple(dict.fromkeys(each for table in tables for each in table.warnings))
    twin = None if TEST in source.splits else unread_twin(tables[0].file)
    if twin and twin not in left_out:
        warnings += (
            f"{twin} is not read, and the test split is drawn from the training data; if it has "
            f"labels, set `{dataset.source}: {{train: {tables[0].file}, test: {twin}}}`",
        )
    if is_regression:
        targets = (x for table in tables for row in table for x in numbers.targets(table, row))
        values = np.fromiter(targets, np.float32).reshape(len(source.labels), -1)
        source = replace(source, targets=Targets(tables[0].roles.labels, values))
    corrections = {each for table in tables for each in table.corrections}
    if left_out and is_regression:
        corrections.add("withheld labels were taken for targets")
    return replace(source, warnings=warnings, corrections=tuple(sorted(corrections)))


@dataclass
class TableRows:
    """It holds rows that have their inputs in them, and reads all but images."""

    tables: Sequence[Table]
    numbers: Numbers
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
                    elif not table.dataset.columns.features:
                        yield row.inputs[0] if isinstance(row.inputs[0], bytes) else b""
                    else:
                        yield array("f", self.numbers.features(table, row)).tobytes()

        write_blobs(stem, blobs())
        self._stored = Blobs(stem)
        has_images = not (self.tokenizer or self.tables[0].dataset.columns.features)
        return labelling.source(
            ImageRows(self._stored.__getitem__, self.name) if has_images else self
        )

    def name(self, index: int) -> str:
        table = self.tables[bisect_right(self._starts, index) - 1]
        return table.place(self._lines[index])

    def find_broken(self, count: int, form: Form) -> dict[int, str]:
        return {}

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        for block in blocks:
            for start in range(0, len(block), _ROWS_AT_ONCE):
                yield np.stack([self._example(i) for i in block[start : start + _ROWS_AT_ONCE]])

    def losses(self, trains: bool) -> list[str]:
        return []

    def is_grey(self) -> bool:
        return False

    def _example(self, index: int) -> np.ndarray:
        if self.tokenizer is None:
            return np.frombuffer(self._stored[index], np.float32)
        with naming(self.name(index)):
            return self.tokenizer.row(self._stored[index].decode(), self.length)
