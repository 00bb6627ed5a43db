"""A table, and its forms as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from crosstrain.report.analysis.statistics import Estimate
from crosstrain.report.measures import span
from crosstrain.tables import Value, to_csv


@dataclass(frozen=True)
class Figure:
    estimate: Estimate
    show: Callable[[float], str]
    marked: bool = False
    """Its row's notes say why it cannot be taken at face value."""

    @property
    def text(self) -> str:
        return self.show(self.estimate.value) + "†" * self.marked

    @property
    def interval(self) -> str:
        return span(self.estimate.interval, self.show) if self.estimate.interval else ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


Cell = Figure | str | int | None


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
    rows: tuple[tuple[Cell, ...], ...]

    @classmethod
    def of(
        cls, name: str, titles: Mapping[str, str], rows: Iterable[Mapping[str, Cell]]
    ) -> "Table":
        """Leaves out each column that has nothing in it."""
        rows = list(rows)
        columns = []
        for key, title in titles.items():
            if cells := [cell for row in rows if (cell := row.get(key)) not in (None, "")]:
                numeric = not any(isinstance(cell, str) for cell in cells)
                intervals = any(isinstance(cell, Figure) and cell.interval for cell in cells)
                columns.append(Column(key, title, numeric, intervals))
        body = tuple(tuple(row.get(column.key) for column in columns) for row in rows)
        return cls(name, tuple(columns), body)


def as_csv(table: Table) -> str:
    """Plain numbers in the units of runs.csv, with each end of an interval in its own column."""
    header = [
        column.key + end
        for column in table.columns
        for end in (("", "_low", "_high") if column.intervals else ("",))
    ]
    body = (
        [value for each in zip(table.columns, row, strict=True) for value in _values(*each)]
        for row in table.rows
    )
    return to_csv([header, *body])


def _values(column: Column, cell: Cell) -> list[Value]:
    value = cell.estimate.value if isinstance(cell, Figure) else cell
    interval = cell.estimate.interval if isinstance(cell, Figure) else None
    return [value, *(interval or (None, None))] if column.intervals else [value]


def as_markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    rule = line("---:" if column.numeric else "---" for column in table.columns)
    header, *body = (line(map(_markdown, row)) for row in _texts(table))
    return "".join([header, rule, *body])


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and escaping it makes the source hard to read.
    return re.sub(r"[\\`*\[\]<>|&~$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)


def as_latex(table: Table) -> str:
    """A `tabular` that needs the booktabs package."""
    alignment = "".join("r" if column.numeric else "l" for column in table.columns)
    header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in _texts(table))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as part of the \\ or the rule before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "·": r"$\cdot$",
        "†": r"\dag{}",
    }
)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-\0", text).translate(_LATEX).replace("\0", "{}")


def _texts(table: Table) -> list[list[str]]:
    rows = [[column.title for column in table.columns], *table.rows]
    return [
        [re.sub(r"[\x00-\x1f\x7f]", " ", "" if cell is None else str(cell)) for cell in row]
        for row in rows
    ]
