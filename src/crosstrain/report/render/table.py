"""A table of the report, and its forms as CSV, Markdown and plain text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from crosstrain.report.analysis.groups import group_by
from crosstrain.report.analysis.notes import Note
from crosstrain.report.measures import span
from crosstrain.statistics import Estimate
from crosstrain.tables import Value, to_csv

NOTES = "notes"
"""The column of a row's notes, which every form but CSV shows once, under the table."""
NAMES = ("rank", "source", "experiment", "framework", "name", "scope", "first", "second")
"""The columns that say what a row is about."""


@dataclass(frozen=True)
class Figure:
    estimate: Estimate
    show: Callable[[float], str]
    marked: bool = False
    """The row's notes say why the figure cannot be taken at face value."""
    values: tuple[float, ...] = ()
    """Each seed's value."""
    sign: int = 0
    """1 where the most is best, and -1 where the least is."""
    remark: str = ""
    """Shown in place of an interval that would mislead."""
    is_best: bool = False
    definition: str = ""
    """Figures that are defined differently are no rivals."""

    @classmethod
    def single(cls, value: float, show: Callable[[float], str], marked: bool = False) -> "Figure":
        return cls(Estimate(value, 1), show, marked)

    @property
    def text(self) -> str:
        return self.show(self.estimate.value) + ("†" if self.marked else "")

    @property
    def detail(self) -> str:
        """An interval from two seeds is thirteen times their gap, and says less than they do."""
        if self.remark or len(self.values) == 2:
            return self.remark or " and ".join(map(self.show, self.values))
        return span(self.estimate.interval, self.show) if self.estimate.interval else ""

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


Cell = Figure | str | int | tuple[Note, ...] | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    numeric: bool
    intervals: bool


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]
    shared: tuple[str, ...] = ()
    """What stood in the columns that were left out for being constant."""

    @classmethod
    def of(cls, name: str, titles: Mapping[str, str], rows: Iterable[Row]) -> "Table":
        """Leave out each column that has nothing in it."""
        rows = tuple(rows)
        columns = []
        for key, title in titles.items():
            if cells := [cell for row in rows if (cell := row.get(key)) not in (None, "", ())]:
                numeric = not any(isinstance(cell, str | tuple) for cell in cells)
                intervals = any(isinstance(c, Figure) and c.estimate.interval for c in cells)
                columns.append(Column(key, title, numeric, intervals))
        return cls(name, tuple(columns), rows)

    def only(self, *keys: str) -> "Table":
        return replace(self, columns=tuple(each for each in self.columns if each.key in keys))

    def without(self, *keys: str) -> "Table":
        return replace(self, columns=tuple(each for each in self.columns if each.key not in keys))

    def varying(self) -> "Table":
        """Move each constant column under the table. A lone row keeps its figures."""
        constant = [
            each
            for each in self.shown
            if len({text_of(row.get(each.key)) for row in self.rows}) == 1
            and (len(self.rows) > 1 or not isinstance(self.rows[0][each.key], Figure))
        ]
        if len(constant) == len(self.shown):
            return self
        shared = [f"{each.title}: {text_of(self.rows[0].get(each.key))}" for each in constant]
        return replace(self.without(*(each.key for each in constant)), shared=tuple(shared))

    @property
    def shown(self) -> tuple[Column, ...]:
        return tuple(each for each in self.columns if each.key != NOTES)

    @cached_property
    def _numbered(self) -> dict[str, int]:
        notes = Counter(note for row in self.rows for note in self._notes_of(row))
        some = [note for note, count in notes.items() if count < len(self.rows)]
        return dict.fromkeys(notes, 0) | {note: number for number, note in enumerate(some, 1)}

    @property
    def footnotes(self) -> list[tuple[int, str]]:
        """A note that holds for every row has the number 0, and no mark."""
        shared = [(0, "; ".join(self.shared))] if self.shared else []
        return shared + sorted((number, note) for note, number in self._numbered.items())

    def marks(self, row: Row, column: Column) -> str:
        """A row's marks follow its last name."""
        names = [each for each in self.shown if each.key in NAMES] or self.shown[:1]
        numbers = (self._numbered[note] for note in self._notes_of(row))
        return ",".join(map(str, sorted(filter(None, numbers)))) if column == names[-1] else ""

    def _notes_of(self, row: Row) -> tuple[str, ...]:
        notes = row.get(NOTES) if any(each.key == NOTES for each in self.columns) else None
        return tuple(dict.fromkeys(map(str, notes))) if isinstance(notes, tuple) else ()


def with_best(rows: Iterable[Row]) -> list[Row]:
    """Mark each column's best among the rows that share a `contest`, unless all of them tie."""
    marked = [dict(row) for row in rows]
    for block in group_by(marked, lambda row: row.get("contest")).values():
        for name in {name for row in block for name in row}:
            cells = [(row, cell) for row in block if isinstance(cell := row.get(name), Figure)]
            is_open = any(cell.marked or not cell.sign for _, cell in cells)
            is_open |= len({cell.definition for _, cell in cells}) > 1
            if is_open or len({cell.text for _, cell in cells}) < 2:
                continue
            best = max((cell for _, cell in cells), key=lambda c: c.sign * c.estimate.value)
            for row, cell in cells:
                row[name] = replace(cell, is_best=cell.text == best.text)
    return marked


def text_of(cell: Cell) -> str:
    text = "; ".join(map(str, cell)) if isinstance(cell, tuple) else cell
    return "" if text is None else re.sub(r"[\x00-\x1f\x7f]", " ", str(text))


def as_csv(table: Table) -> str:
    """Plain numbers in the units of runs.csv, with each end of an interval in its own column."""
    header = [
        column.key + end
        for column in table.columns
        for end in (("", "_low", "_high") if column.intervals else ("",))
    ]
    body = (
        [value for column in table.columns for value in _values(column, row.get(column.key))]
        for row in table.rows
    )
    return to_csv([header, *body])


def _values(column: Column, cell: Cell) -> list[Value]:
    if isinstance(cell, Figure):
        value, interval = cell.estimate.value, cell.estimate.interval
        return [value, *(interval or (None, None))] if column.intervals else [value]
    plain = "; ".join(map(str, cell)) if isinstance(cell, tuple) else cell
    return [plain, None, None] if column.intervals else [plain]


def as_text(table: Table) -> list[list[str]]:
    """Give the titles, and then each row."""

    def cell(row: Row, column: Column) -> str:
        marks = table.marks(row, column)
        return text_of(row.get(column.key)) + (f" [{marks}]" if marks else "")

    body = ([cell(row, column) for column in table.shown] for row in table.rows)
    return [[column.title for column in table.shown], *body]


def footnote_lines(table: Table) -> list[str]:
    return [text_of(f"[{number}] {note}" if number else note) for number, note in table.footnotes]


def as_markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    def shown(text: str, cell: Cell) -> str:
        is_best = isinstance(cell, Figure) and cell.is_best
        return f"**{_markdown(text)}**" if is_best else _markdown(text)

    table = table.varying()
    header, *body = as_text(table)
    lines = [line(map(_markdown, header))]
    lines.append(line("---:" if column.numeric else "---" for column in table.shown))
    for texts, row in zip(body, table.rows, strict=True):
        lines.append(line(map(shown, texts, (row.get(column.key) for column in table.shown))))
    return "".join([*lines, *(f"\n{_markdown(each)}\n" for each in footnote_lines(table))])


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and escaping it makes the source hard to read.
    return re.sub(r"[\\`*\[\]<>|&~$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)
