"""Rows as plain columns, which read the same in a terminal and in a pipe, and rows as CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

Value = str | int | float | None

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def padded(
    rows: Sequence[Sequence[str]], alignment: str, width_of: Callable[[list[int]], int] = max
) -> Iterator[list[str]]:
    """Pad each cell to its column's width. `alignment` has a < or a > for each column."""
    from rich.cells import cell_len  # A job's environment lacks it, and may write CSV.

    widths = [width_of(list(map(cell_len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for cell, width, side in zip(row, widths, alignment, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if side == "<" else gap + cell)
        yield cells


def in_columns(
    rows: Iterable[Sequence[str]], alignment: str, width_of: Callable[[list[int]], int] = max
) -> Iterator[str]:
    """Lines are never wrapped or cut, as rich's tables are, so that they can be searched."""
    table = [[printable(cell) for cell in row] for row in rows]
    return ("  ".join(cells).rstrip() for cells in padded(table, alignment, width_of))


def printable(name: str) -> str:
    """A file's or a class's name may hold a line break, or a code that steers the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def to_csv(rows: Iterable[Sequence[Value]]) -> str:
    text = io.StringIO()
    # With "\n" alone as the terminator, Python 3.11 would leave a carriage return unquoted.
    csv.writer(text, lineterminator="\r\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().replace("\r\n", "\n")


def _cell(value: Value) -> Value:
    if isinstance(value, float):
        return f"{value:.9g}" if math.isfinite(value) else None
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        # A spreadsheet would run it as a formula.
        return f"'{value}"
    return value
