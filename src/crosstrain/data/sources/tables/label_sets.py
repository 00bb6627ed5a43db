"""Read any number of labels for each row, from columns of flags or from one column of lists."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from crosstrain.data.sources.naming import in_class_order, some_of
from crosstrain.data.sources.source import Targets
from crosstrain.data.sources.tables.columns import Number
from crosstrain.data.sources.tables.table import Row, Table, class_named, flag_in

SEPARATORS = "|;,"
"""A column is split at the first of these that any of its cells has."""
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BRACKETED = re.compile(r"""\[(.*)\]|\{(.*)\}|\((['"\d].*[\d'",]|\d?)\)|set\(()\)""", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def bracketed(cell: str) -> list[str] | None:
    """Read a list as JSON, Python, NumPy or PostgreSQL writes it. None is for any other cell."""
    if not (match := _BRACKETED.fullmatch(cell)):
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell), list):
            return ["" if each is None else str(each) for each in items]
    inside = _NUMPY_SCALAR.sub(r"\1", match[match.lastindex or 0])
    if not _QUOTED.sub("", inside).strip(", \n"):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(each) for each in _QUOTED.findall(inside)]
    if re.fullmatch(r"([-\d.\s]|True|False)*", inside):
        return inside.split()
    return [each.strip(' "') for each in re.split("[,;]", inside)]


def separator_of(cells: Iterable[str]) -> str:
    """Without any other, a space separates labels, since otherwise no row would have two."""
    plain = (cell for cell in cells if not _BRACKETED.fullmatch(cell))
    found = {each for cell in plain for each in SEPARATORS if each in cell}
    return next((each for each in SEPARATORS if each in found), " ")


class LabelSets:
    def __init__(self, tables: Sequence[Table], known: tuple[str, ...] = ()) -> None:
        """`known` are the labels of a trained model."""
        self._tables, self._known, self._is_known = tables, known, frozenset(known)
        self._columns = tables[0].dataset.columns.label or tables[0].roles.labels
        self._separator, self._spaced = " ", ""
        self._names: tuple[str, ...] = ()

    def store(self, file: Path, count: int) -> Targets:
        """Write a 0 or 1 for each of the `count` rows and each label."""
        first = self._tables[0]
        flagged = self._columns if len(self._columns) > 1 else self._survey()
        names = self._known or flagged or self._names
        if not names:
            raise first.error(next(iter(first)).line, "neither this row nor any other has a label")
        places = {name: n for n, name in enumerate(names)}
        order = [places.get(name, -1) for name in flagged]
        if flagged and sorted(order) != list(range(len(names))):
            raise first.error(
                next(iter(first)).line,
                f"has the labels {some_of(flagged, 20)}, and the model {some_of(names, 20)}",
            )
        values = np.asarray(np.memmap(file, np.float32, "w+", shape=(count, len(names))))
        for value, (table, row) in zip(values, self._rows(), strict=True):
            if flagged:
                value[order] = list(self._flags(table, row, flagged))
                continue
            for label in self._listed(row.labels[0]):
                if label not in places:
                    cause = f'the model was not trained on "{label}"'
                    raise table.error(row.line, f"{cause}; its labels are {some_of(names, 20)}")
                value[places[label]] = 1
        return Targets(names, values)

    def warnings(self) -> Iterator[str]:
        if self._spaced:
            yield (
                f'labels such as "{self._spaced}" were split at their spaces; if a label may hold '
                "a space, write the lists as [a b, c]"
            )
        names = set(self._names)
        parts = ((name, re.split(rf"\s*[{SEPARATORS}]\s*", name)) for name in self._names)
        if joined := [name for name, each in parts if len(each) > 1 and names.issuperset(each)]:
            yield (
                f"{some_of(joined, 3)} count as single labels; if they are lists, use one "
                "separator throughout"
            )

    def _rows(self) -> Iterator[tuple[Table, Row]]:
        return ((table, row) for table in self._tables for row in table)

    def _survey(self) -> tuple[str, ...]:
        """Find the labels that one column lists, or name its flags if every row has as many."""
        cells = (row.labels[0] for _, row in self._rows())
        self._separator = separator_of(cell for cell in cells if cell not in self._is_known)
        names, lengths = set[str](), set[int]()
        for _, row in self._rows():
            names.update(labels := self._listed(row.labels[0]))
            lengths.add(len(labels))
        self._names, (column,), length = in_class_order(names), self._columns, max(lengths)
        if len(lengths) > 1 or any(flag_in(name) is None for name in names):
            return ()
        flagged = (column,) if length == 1 else tuple(f"{column}{n}" for n in range(length))
        return flagged if self._known in ((), flagged) else ()

    def _listed(self, cell: str) -> list[str]:
        if isinstance(cell, Number) and cell == "nan":
            return []
        labels = [cell] if cell in self._is_known else bracketed(cell)
        if labels is None:
            labels = cell.split() if self._separator == " " else cell.split(self._separator)
            if self._separator == " " and len(labels) > 1 and re.search(r"[^\d\s.]", cell):
                self._spaced = self._spaced or cell
        return [class_named(" ".join(each.split())) for each in labels if each.strip()]

    def _flags(self, table: Table, row: Row, names: Sequence[str]) -> Iterator[bool]:
        cells = row.labels if len(self._columns) > 1 else self._listed(row.labels[0])
        for name, cell in zip(names, cells, strict=True):
            if (flag := flag_in(cell)) is None:
                found = f'"{cell}"' if cell else "empty"
                remedy = "write 1 or 0, true or false, or yes or no"
                raise table.error(row.line, f"the label {name} is {found}; {remedy}")
            yield flag
