"""Read a table's numbers, whose points and commas may mark decimals or thousands."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field

from crosstrain.data.sources.tables.columns import Number
from crosstrain.data.sources.tables.table import Row, Table

_LARGEST_FLOAT32 = 3.4e38
_AMBIGUOUS = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_SPACED = re.compile(r"[-+−]?[1-9]\d{0,2}([\s'’])\d{3}(?:\1\d{3})*(?:[.,]\d+)?")
_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"}
_OTHER_MARK = {".": ",", ",": "."}


@dataclass
class _Column:
    """What a column's cells show of how it writes numbers."""

    decimal_marks: set[str] = field(default_factory=set)
    largest_whole: float = -1
    """The largest number that is written with no mark."""
    has_padded: bool = False
    """Some ambiguous cell ends in a zero."""
    has_words: bool = False

    def note(self, cell: str) -> None:
        if _AMBIGUOUS.fullmatch(cell):
            self.has_padded |= cell.endswith("0")
        elif grouped := _GROUPED.fullmatch(cell):
            self.decimal_marks.add(_OTHER_MARK[grouped[1]])
        elif math.isnan(value := _parsed(cell)):
            self.has_words |= not is_empty(cell)
        elif marks := {".", ","}.intersection(cell):
            self.decimal_marks |= marks
        else:
            self.largest_whole = max(self.largest_whole, abs(value))


class Numbers:
    """The numbers of a dataset's tables. A cell such as 1.250 is judged by its whole column."""

    def __init__(self, tables: Sequence[Table], *, has_targets: bool = False) -> None:
        self.tables, self._has_targets = tables, has_targets
        self._columns: dict[Table, dict[str, _Column]] = {}
        self._used_marks: dict[Table, set[str]] = {}
        self._all_marks: dict[Table, set[str]] = {}
        self._verdicts: dict[tuple[Table, str, str], bool | None] = {}

    def features(self, table: Table, row: Row) -> Iterator[float]:
        """An empty number is NaN, where the dataset says how to fill it."""
        for name, cell in zip(table.wanted.numbers, row.inputs, strict=False):
            if isinstance(cell, bytes):
                raise table.error(row.line, f"the {name} is stored as bytes; store it as a number")
            if abs(value := self._value(table, row.line, name, cell)) < _LARGEST_FLOAT32:
                yield value
            elif is_empty(cell):
                if not table.dataset.missing:
                    cause = _no_number(cell, name) if cell else f"the {name} is empty"
                    raise table.error(
                        row.line,
                        f"{cause}; fill it in, remove the row, or train with "
                        "`missing: median` in the dataset",
                    )
                yield math.nan
            elif cell.lower() in ("true", "false"):
                yield float(cell.lower() == "true")
            else:
                remedy = f"correct it or, if the column holds categories, move {name} from "
                raise table.error(
                    row.line,
                    f"{_no_number(cell, name)}; {remedy}`features` to `columns.categories`",
                )

    def targets(self, table: Table, row: Row) -> Iterator[float]:
        for name, cell in zip(table.roles.labels, row.labels, strict=True):
            if not abs(value := self._value(table, row.line, name, cell)) < _LARGEST_FLOAT32:
                raise table.error(
                    row.line, f"{_no_number(cell, name)}; correct it or remove the row"
                )
            yield value

    def _value(self, table: Table, line: int, name: str, cell: str) -> float:
        grouped = not isinstance(cell, Number) and _GROUPED.fullmatch(cell)
        if grouped and self._has_thousands(table, line, name, cell, grouped[1]):
            table.corrections.add("a point between thousands was read as a decimal point")
            return _parsed(cell.replace(grouped[1], ""))
        return _parsed(cell)

    def _has_thousands(self, table: Table, line: int, name: str, cell: str, mark: str) -> bool:
        if not _AMBIGUOUS.fullmatch(cell):
            return True
        if (key := (table, name, mark)) not in self._verdicts:
            self._verdicts[key] = self._judge(*key)
        if (verdict := self._verdicts[key]) is None:
            whole, fraction = cell.replace(mark, ""), f"{cell}0"
            raise table.error(
                line,
                f'"{cell}" may be a fraction or thousands, and the column {name} does not settle '
                f"which; write such numbers as {whole} or as {fraction}",
            )
        return verdict

    def _judge(self, table: Table, name: str, mark: str) -> bool | None:
        """Say whether the mark separates thousands in this column, or None if that is unclear."""
        column = self._survey(table)[name]
        if marks := column.decimal_marks:
            return None if len(marks) > 1 else mark not in marks
        for marks in filter(None, self._marks_around(table, name, mark)):
            if marks == {mark}:
                return False
            # A column that has 1250 does not separate thousands.
            return True if mark not in marks and column.largest_whole < 1000 else None
        if mark == ",":
            return None
        if table.separator == ";":
            # Spreadsheets take semicolons where the comma is the decimal mark.
            is_doubtful = 0 <= column.largest_whole < 1000 or not table.wanted.is_labelled
        else:
            # No format writes both 950 and 1.250 for fractions.
            is_doubtful = 100 <= column.largest_whole < 1000 and column.has_padded
        return None if is_doubtful else False

    def _marks_around(self, table: Table, name: str, mark: str) -> Iterator[set[str]]:
        """Yield the decimal marks that are used elsewhere, the most telling first."""
        if mark == ".":
            yield self._used_marks[table]
            # Elsewhere an unread column's 1,2 is likelier a list.
            yield self._all_marks[table] if table.separator == ";" else set()
        yield _marks(self._survey(each).get(name, _Column()) for each in self.tables)
        if mark == ".":
            yield set().union(*self._used_marks.values())

    def _survey(self, table: Table) -> dict[str, _Column]:
        """Take one more pass over a table, which only an ambiguous cell calls for."""
        if table not in self._columns:
            columns, again = defaultdict[str, _Column](_Column), copy(table)
            again.warnings = []
            with again.reading():
                for _, cells in again.records():
                    for name, cell in cells.items():
                        if cell and isinstance(cell, str) and not isinstance(cell, Number):
                            columns[name].note(cell)
            used = [*table.wanted.numbers]
            used += again.roles.labels if self._has_targets else ()
            self._columns[table] = columns
            self._used_marks[table] = _marks(columns[name] for name in used)
            self._all_marks[table] = _marks(e for e in columns.values() if not e.has_words)
        return self._columns[table]


def is_empty(cell: str) -> bool:
    """Recognise the ways in which pandas, R, SQL and spreadsheets write that a number is absent."""
    return cell.lower() in _EMPTY or cell == "None"


def is_number(cell: str) -> bool:
    return bool(_GROUPED.fullmatch(cell)) or math.isfinite(_parsed(cell))


def _no_number(cell: str, column: str) -> str:
    return f'"{cell}" is not a finite number, in the column {column}'


def _marks(columns: Iterable[_Column]) -> set[str]:
    return {mark for column in columns for mark in column.decimal_marks}


def _parsed(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        spaced = _SPACED.fullmatch(cell)
        return _parsed(cell.replace(spaced[1], "")) if spaced else math.nan
