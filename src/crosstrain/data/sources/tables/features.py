"""Make feature vectors of a table's numbers and categories, by the training split's statistics."""

import json
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from crosstrain.data.checks import alike_warnings
from crosstrain.data.sources.naming import in_class_order
from crosstrain.data.sources.source import Form, Rows, in_batches, in_blocks
from crosstrain.data.sources.tables.columns import Number
from crosstrain.data.sources.tables.numbers import Numbers
from crosstrain.data.sources.tables.rows import StoredRows
from crosstrain.data.sources.tables.table import Row, Table, class_named
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import TableEncoding
from crosstrain.wording import counted

MOST_CATEGORIES = 10_000


class FeatureRows(StoredRows, Rows):
    """A blob has a row's numbers in float64, and then any categories as JSON."""

    def __init__(self, numbers: Numbers) -> None:
        super().__init__(numbers.tables)
        self._numbers, self._wanted = numbers, numbers.tables[0].wanted
        self._width = len(self._wanted.numbers)
        self._warnings: list[str] = []
        self._unseen = Counter[str]()
        self._first_unseen: dict[str, str] = {}

    def blob(self, table: Table, row: Row) -> bytes:
        numbers = array("d", self._numbers.features(table, row)).tobytes()
        categories = [_category(cell) for cell in row.inputs[self._width :]]
        return numbers + json.dumps(categories).encode() if categories else numbers

    def fit(self, training: Callable[[], Iterable[np.ndarray]]) -> TableEncoding | None:
        dataset, names = self.dataset, self._wanted.categories
        if not (dataset.missing or dataset.standardise or names):
            return None
        # On disk and by columns, so that a median needs no column in memory.
        shape = (max(1, self._width), sum(map(len, training())))
        file = np.memmap(self.stem.with_suffix(".columns"), np.float64, "w+", shape=shape)
        columns, seen, start = file[: self._width], [set[str]() for _ in names], 0
        for indices in in_batches(training()):
            numbers, categories = self._cells(indices)
            columns[:, start : (start := start + len(indices))] = numbers.T
            for name, values, cells in zip(names, seen, categories, strict=True):
                values.update(cells)
                if len(values) > MOST_CATEGORIES:
                    raise CrosstrainError(
                        f"columns.categories: {name} has over {MOST_CATEGORIES:,} different "
                        "values, as an id or a free text would; leave it out"
                    )
        ordered = [in_class_order(values) for values in seen]
        for name, each in zip(names, ordered, strict=True):
            self._warnings += alike_warnings(each, f"categories of {name}")
        found = list(map(_statistics, self._wanted.numbers, columns))
        medians, means, deviations = zip(*found, strict=True) if found else ((), (), ())
        return TableEncoding(
            numbers=self._width,
            columns=(*self._wanted.numbers, *names),
            medians=medians if dataset.missing else (),
            means=means if dataset.standardise else (),
            deviations=deviations if dataset.standardise else (),
            categories=tuple(ordered),
        )

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        encoding = form.encoding or TableEncoding(numbers=self._width)
        places = [{value: n for n, value in enumerate(each)} for each in encoding.categories]
        for indices in in_batches(blocks):
            numbers, categories = self._cells(indices)
            if encoding.medians:
                numbers = np.where(np.isnan(numbers), encoding.medians, numbers)
            if encoding.means:
                numbers = (numbers - encoding.means) / encoding.deviations
            parts = zip(self._wanted.categories, places, categories, strict=True)
            one_hot = [self._one_hot(indices, *each) for each in parts]
            yield np.concatenate([numbers, *one_hot], axis=1, dtype=np.float32)

    def warnings(self, trains: bool) -> Iterator[str]:
        yield from self._warnings
        for name, count in self._unseen.items():
            yield (
                f"the {name} of {counted(count, 'row')} is a value that training lacks, such as "
                f"{self._first_unseen[name]}; such values share a category of their own"
            )

    def _cells(self, indices: np.ndarray) -> tuple[np.ndarray, list[tuple[str, ...]]]:
        """Give these rows' numbers, and each column of their categories."""
        blobs, end = [self.stored[index] for index in indices], 8 * self._width
        numbers = np.frombuffer(b"".join(blob[:end] for blob in blobs), np.float64)
        rows = [json.loads(blob[end:]) for blob in blobs if blob[end:]]
        return numbers.reshape(len(blobs), self._width), list(zip(*rows, strict=True))

    def _one_hot(
        self, indices: np.ndarray, name: str, places: dict[str, int], cells: tuple[str, ...]
    ) -> np.ndarray:
        part = np.zeros((len(cells), len(places) + 1), np.float32)
        for row, index, cell in zip(part, indices, cells, strict=True):
            row[places.get(cell, -1)] = 1
            if cell not in places:
                self._unseen[name] += 1
                self._first_unseen.setdefault(name, f'"{cell}" in {self.name(index)}')
        return part


def _category(cell: str | bytes) -> str:
    """Give a value one spelling, whichever format it was saved in."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, Number) and cell == "nan":
        return ""
    cell = " ".join(unicodedata.normalize("NFKC", cell).split())
    return cell.lower() if cell.lower() in ("true", "false") else class_named(cell)


def _statistics(name: str, column: np.ndarray) -> tuple[float, float, float]:
    """Give the median, and the mean and deviation once that fills the gaps. Alters `column`."""
    column.sort()
    if not (count := int(np.searchsorted(column, np.nan))):
        raise CrosstrainError(
            f"columns.features: {name} is empty in every training row, so it has no median; "
            "leave it out"
        )
    median = float(column[(count - 1) // 2] + column[count // 2]) / 2
    if column[0] == column[count - 1]:
        return median, median, 1.0
    column[count:] = median
    mean = float(column.mean())
    squares = sum(float(np.square(block - mean).sum()) for _, block in in_blocks(column))
    return median, mean, (squares / len(column)) ** 0.5 or 1.0
