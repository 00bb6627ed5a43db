"""Tell quotation marks that quote a cell from those that are part of it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from crosstrain.data.sources.tables.columns import Roles, Wanted

RARELY_QUOTED = ("\t", "|")
"""Separators of files that are often written with no quoting."""
_QUOTED = re.compile(r'"([^"]*+(?:""[^"]*+)*+)"')
_OPEN = re.compile(r'"[^"]*+(?:""[^"]*+)*+')
_NUMBER = re.compile(r"[-+−]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_MOST_LABELS, _MOST_SUSPECTS = 10_000, 1000


class Columns:
    """The quoting of each column, in a file whose every line is a whole row."""

    def __init__(
        self, names: Sequence[str], separator: str, is_spaced: bool, texts: Sequence[str]
    ) -> None:
        self._names, self._separator, self._is_spaced = names, separator, is_spaced
        self._texts = [names.index(text) for text in texts]
        self._bare: set[int] = set()
        self._would_join_cells = False

    def have_bare_quotes(self, lines: Iterable[str]) -> bool:
        """Say whether every line is a whole row, and some cell starts with a quote of its own."""
        texts, is_open = {column: Counter[str]() for column in self._texts}, False
        for line in lines:
            if not line.strip():
                continue
            cells = self._split(line)
            if len(cells) != len(self._names):
                if line.startswith("#") and '"' not in line:
                    continue
                return False
            self._would_join_cells |= is_open
            for column, kinds in texts.items():
                kinds[_kind_of_text(cells[column])] += 1
            for column, cell in enumerate(cells if '"' in line else ()):
                self._would_join_cells |= is_open
                is_open = bool(_OPEN.fullmatch(cell))
                if cell.startswith('"') and not _QUOTED.fullmatch(cell.rstrip()):
                    self._bare.add(column)
        self._bare.update(column for column, kinds in texts.items() if _are_bare(kinds))
        return bool(self._bare)

    def differ_from_csv(self, used: Collection[str]) -> bool:
        """Say whether a CSV reader would give other rows, or other cells in these columns."""
        return self._would_join_cells or not {self._names[n] for n in self._bare}.isdisjoint(used)

    def row(self, line: str) -> list[str]:
        cells = self._split(line)
        for column, cell in enumerate(cells if '"' in line else ()):
            if column not in self._bare and (quoted := _QUOTED.fullmatch(cell.rstrip())):
                cells[column] = quoted[1].replace('""', '"')
        return cells

    def _split(self, line: str) -> list[str]:
        cells = line.rstrip("\r\n").split(self._separator)
        return [cell.lstrip(" ") for cell in cells] if self._is_spaced else cells


def _kind_of_text(cell: str) -> str:
    if quoted := _QUOTED.fullmatch(cell):
        inside = quoted[1]
        return "escaped" if '"' in inside else "quoted comma" if "," in inside else "quoted"
    return "stray" if '"' in cell else "comma" if "," in cell else "plain"


def _are_bare(texts: Counter[str]) -> bool:
    """A writer quotes all texts, or those with quotes, or, as Excel does, those with commas too."""
    if not any(texts[kind] for kind in ("escaped", "quoted comma", "quoted")):
        return False
    if texts["stray"]:
        return True
    if texts["escaped"] or not (texts["plain"] or texts["comma"]):
        return False
    return bool(texts["quoted"] or texts["comma"])


class JoinedRows:
    """A search for a quoted cell whose lines are rows of the table, and not one long text."""

    def __init__(self, names: Sequence[str], roles: Roles, wanted: Wanted, separator: str) -> None:
        self._names, self._roles, self._separator = names, roles, separator
        self._features = wanted.numbers
        # Two lines of prose may each have as many commas as a row by chance.
        self._fewest_lines = 3 if wanted.texts and separator not in RARELY_QUOTED else 2
        self._labels: set[str] = set()
        self._suspects: list[tuple[range, set[str]]] = []

    def note(self, line: int, lines: Sequence[str], cells: Mapping[str, str]) -> None:
        if self._roles.labels and len(self._labels) < _MOST_LABELS:
            self._labels.add(cells[self._roles.labels[0]])
        if len(lines) < self._fewest_lines or len(self._suspects) == _MOST_SUSPECTS:
            return
        rows = [self._as_row(each) for each in lines if each.strip()]
        if len(rows) >= self._fewest_lines and all(rows):
            columns = () if self._features else self._roles.labels[:1]
            labels = {row[name] for row in rows for name in columns}
            self._suspects.append((range(line, line + len(lines)), labels))

    def first(self) -> range | None:
        """Return the lines of the first such cell, once all rows have shown what labels are."""
        return next((lines for lines, labels in self._suspects if labels <= self._labels), None)

    def _as_row(self, line: str) -> dict[str, str]:
        cells = [cell.strip().strip('"') for cell in line.split(self._separator)]
        row = dict(zip(self._names, cells, strict=False))
        needed = self._roles.names if self._roles.labels else self._names
        is_row = not any(cells[len(self._names) :]) and all(name in row for name in needed)
        is_row = is_row and len(self._names) > 1
        numbers = filter(None, (row[name] for name in self._features))
        return row if is_row and all(map(_NUMBER.fullmatch, numbers)) else {}
