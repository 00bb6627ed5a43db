"""Plain columns of text, which read the same in a terminal and in a pipe."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len


def printable(name: str) -> str:
    """A file's or a class's name may hold a line break, or a code that steers the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def in_columns(rows: Iterable[Sequence[str]], alignment: str) -> Iterator[str]:
    """`alignment` has a < or a > for each column."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for cell, width, side in zip(row, widths, alignment, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(cell + gap if side == "<" else gap + cell)
        yield "  ".join(cells).rstrip()
