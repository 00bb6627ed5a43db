"""Make a source of tables, whose rows are images, texts or feature vectors."""

from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain.data.sources.blobs import Blobs, store_examples
from crosstrain.data.sources.images import ImageRows, source_of_files
from crosstrain.data.sources.source import TEST, Form, Rows, Source, Targets, in_blocks
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.numbers import Numbers
from crosstrain.data.sources.tables.shards import unread_twin
from crosstrain.data.sources.tables.table import Table
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.errors import naming
from crosstrain.study.datasets import MAX_TOKENS

_ROWS_AT_ONCE = 256


def read_tables(
    listings: Mapping[Table, TableListing],
    scratch: Path,
    tokenizer: Tokenizer | None,
    is_regression: bool,
    left_out: Collection[Path] = (),
) -> Source:
    """`left_out` are the files that were found to have no labels."""
    first, *_ = tables = list(listings)
    numbers = Numbers(tables, has_targets=is_regression)
    if first.lists_files:
        images = (image for listing in listings.values() for image in listing)
        images = (each._replace(label="") if is_regression else each for each in images)
        source = source_of_files(images, scratch)
    else:
        source = TableRows(numbers, tokenizer).store(scratch / "rows", is_regression)
    warnings = tuple(dict.fromkeys(each for table in tables for each in table.warnings))
    twin = None if TEST in source.splits else unread_twin(first.file)
    if twin and twin not in left_out:
        warnings += (
            f"{twin} is not read, and the test split is drawn from the training data; if it has "
            f"labels, set `{first.dataset.source}: {{train: {first.file}, test: {twin}}}`",
        )
    if is_regression:
        targets = (x for table in tables for row in table for x in numbers.targets(table, row))
        values = np.fromiter(targets, np.float32).reshape(len(source.labels), -1)
        source = replace(source, targets=Targets(first.roles.labels, values))
    corrections = {each for table in tables for each in table.corrections}
    if left_out and is_regression:
        corrections.add("withheld labels were taken for targets")
    return replace(source, warnings=warnings, corrections=tuple(sorted(corrections)))


class TableRows(Rows):
    """Rows that have their inputs in them: texts, feature vectors or embedded images."""

    _stored: Blobs

    def __init__(self, numbers: Numbers, tokenizer: Tokenizer | None = None) -> None:
        self._tables, self._numbers, self._tokenizer = numbers.tables, numbers, tokenizer
        self._dataset = self._tables[0].dataset
        self._lines, self._starts = array("I"), list[int]()

    def store(self, stem: Path, is_regression: bool) -> Source:
        def rows(stored: Blobs) -> Rows:
            self._stored = stored
            has_images = not (self._tokenizer or self._dataset.columns.features)
            return ImageRows(stored.__getitem__, self.name) if has_images else self

        return store_examples(self._examples(is_regression), stem, rows)

    def name(self, index: int) -> str:
        table = self._tables[bisect_right(self._starts, index) - 1]
        return table.place(self._lines[index])

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        for block in blocks:
            for _, indices in in_blocks(block, _ROWS_AT_ONCE):
                yield np.stack([self._example(index) for index in indices])

    def _examples(self, is_regression: bool) -> Iterator[tuple[str, str, bytes]]:
        for table in self._tables:
            self._starts.append(len(self._lines))
            for row in table:
                self._lines.append(row.line)
                if self._tokenizer:
                    blob = row.inputs[0].encode()
                elif self._dataset.columns.features:
                    blob = array("f", self._numbers.features(table, row)).tobytes()
                else:
                    blob = row.inputs[0] if isinstance(row.inputs[0], bytes) else b""
                yield row.split, "" if is_regression else row.class_name, blob

    def _example(self, index: int) -> np.ndarray:
        if self._tokenizer is None:
            return np.frombuffer(self._stored[index], np.float32)
        with naming(self.name(index)):
            length = self._dataset.max_tokens or MAX_TOKENS
            return self._tokenizer.row(self._stored[index].decode(), length)
