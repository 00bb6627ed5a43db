"""Read a CSV file, or a plain list of files and labels, as people write them."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, TextIO

from crosstrain.data.sources.naming import is_image_name
from crosstrain.data.sources.tables import quoting
from crosstrain.data.sources.tables.columns import Absent, Roles
from crosstrain.data.sources.tables.table import MissingColumns, Table
from crosstrain.errors import CrosstrainError

_TOTALS = re.compile(r"(?i)\s*(grand )?(totals?|sum)\W*")
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_LONGEST_CELL = 1 << 26


@dataclass(frozen=True)
class _Header:
    line: int
    """The rows start after this line."""
    separator: str
    names: list[str]
    is_spaced: bool = True
    """A space may follow each separator."""


class CsvFile(Table):
    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        self.refuse_other_formats()
        csv.field_size_limit(_LONGEST_CELL)
        line, last, totals, has_texts = 0, 0, [], bool(self.wanted.texts)
        try:
            encoding = self.dataset.encoding or self._encoding()
            with self.file.open(newline="", encoding=encoding) as text:
                header = self._header(list(islice(text, _TITLE_LINES)))
                self.separator, line = header.separator, header.line + 1
                joined = quoting.JoinedRows(header.names, self.roles, self.wanted, self.separator)
                for row, lines in self._rows(text, header):
                    if cells := self._cells(row, header, line):
                        joined.note(line, lines, cells)
                        yield line, cells
                        last = line
                        totals += [line] if _TOTALS.fullmatch(row[0]) else []
                    line += len(lines)
                if span := joined.first():
                    raise self.error(
                        span[0],
                        f"a quote joins the rows down to line {span[-1]} into one; put quotes "
                        "round a cell that starts with one, and double those inside it",
                    )
        except csv.Error as error:
            if has_texts:
                cause = "put quotes round a text that starts with one, and double those inside it"
                raise self.error(line, f"a quote is not closed; {cause}") from None
            raise CrosstrainError(f"{self.file}: not valid CSV ({error})") from None
        if len(totals) == 1 and totals[0] == last:
            advice = "remove it or, if it is an example, move it up"
            raise self.error(last, f"this last row seems to hold totals; {advice}")

    def all_cells(self) -> Iterator[dict[str, str]]:
        csv.field_size_limit(_LONGEST_CELL)
        with self.file.open(newline="", encoding=self._encoding()) as text:
            lines = list(islice(text, _TITLE_LINES))
            separator, width = _commonest_shape(lines)
            rows = enumerate((_split(line, separator) for line in lines), 1)
            # An index has no name, and a title has only one.
            full = ((n, row) for n, row in rows if len(row) == width < 2 * sum(map(bool, row)))
            number, names = next(full, (0, []))
            if any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in names):
                raise self.error(
                    number, "holds numbers; add a header above it that names each column"
                )
            header = _Header(number, separator, [name.lower() for name in names])
            self.roles = Roles((), (), None)
            with suppress(csv.Error):  # Reading the table in earnest says what is wrong.
                for row, _ in self._rows(text, header):
                    if names and len(row) <= width and (cells := self._cells(row, header, number)):
                        yield {name: cells[name.lower()] for name in names}

    def _rows(self, text: TextIO, header: _Header) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each row's cells, and the lines that it is written on."""
        separator, has_texts = header.separator, bool(self.wanted.texts)
        is_spaced = header.is_spaced or not has_texts
        text.seek(0)
        above = list(islice(text, header.line))
        # Whatever quotes the header quotes the cells too.
        if separator in quoting.RARELY_QUOTED and not (above and '"' in above[-1]):
            columns = quoting.Columns(header.names, separator, is_spaced, self.wanted.texts)
            if columns.have_bare_quotes(text):
                if columns.differ_from_csv(self.roles.names):
                    self.corrections.add("quotation marks in a file with no quoting were removed")
                text.seek(0)
                yield from ((columns.row(each), [each]) for each in islice(text, header.line, None))
                return
        text.seek(0)
        lines: list[str] = []

        def noted() -> Iterator[str]:
            for each in islice(text, header.line, None):
                lines.append(each)
                yield each

        # A text may hold line breaks, so only a strict reader can find its open quote.
        for row in _reader(noted(), separator, skipinitialspace=is_spaced, strict=has_texts):
            yield row, lines
            lines = []

    def _cells(self, row: list[str], header: _Header, line: int) -> dict[str, str]:
        cells = [_cleaned(cell) for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == header.names:
            return {}
        # A text may well start with a hashtag, and must not vanish for want of a label.
        texts = self.wanted.texts
        if cells[0].startswith("#") and not any(cells[1:]) and header.names[0] not in texts:
            return {}
        if any(cells[len(header.names) :]):
            raise self.error(
                line,
                f"has more cells than the header; put quotes round a cell that holds "
                f"{header.separator!r}",
            )
        named = dict(zip(header.names, cells + [Absent()] * len(header.names), strict=False))
        # An open quote swallows the rows below it, in whichever column it stands.
        for name, cell in named.items():
            if ("\n" in cell or "\r" in cell) and name not in texts:
                below = header.separator.join(cell.splitlines()[1:]).split(header.separator)
                if name in (*self.roles.names, "split") or any(map(is_image_name, below)):
                    raise self.error(
                        line,
                        f"a quote in the column {name} is not closed on this line; only a text "
                        "may hold a line break",
                    )
        for text in filter(named.get, texts):
            named[text] = re.sub(r"\r\n?", "\n", row[header.names.index(text)])
        return named

    def _encoding(self) -> str:
        with self.file.open("rb") as file:
            start = file.read(4)
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
                raise CrosstrainError(f"{self.file}: a workbook or an archive; save it as CSV")
            if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
                return "utf-32"
            if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return "utf-16"
            if b"\0" in start[:2]:
                return "utf-16-le" if start[0] else "utf-16-be"
            file.seek(0)
            try:
                for _ in codecs.iterdecode(iter(lambda: file.read(1 << 16), b""), "utf-8"):
                    pass
            except UnicodeDecodeError:
                self.warnings.append(
                    f"{self.file} is not UTF-8, and was read as Windows-1252; if its names come "
                    "out garbled, name its `encoding`, such as gbk or shift_jis"
                )
                return "cp1252"
        return "utf-8-sig"

    def _header(self, lines: list[str]) -> _Header:
        filled = [(number, line) for number, line in enumerate(lines, 1) if _cleaned(line)]
        # A header of one name fits any separator.
        is_tabbed = self.file.suffix.lower() == ".tsv"
        for number, line in filled:
            for separator in ("\t", *_SEPARATORS) if is_tabbed else _SEPARATORS:
                names = _names(line, separator)
                if roles := self.wanted.by_name(names):
                    self.roles = roles
                    return self._checked(_Header(number, separator, names, f"{separator} " in line))
        found: list[tuple[int, int, list[str]]] = [(0, 0, [])]
        for (number, line), (_, below) in pairwise([*filled, (0, "")]):
            for separator in (*_SEPARATORS, " "):
                cells, first = _split(line, separator), _split(below, separator)
                if len(cells) > 1 and any(map(is_image_name, cells)):
                    # The rows have begun with no header, so the columns are known by number.
                    names = [str(column) for column in range(1, len(cells) + 1)]
                    self.choose_roles(dict(zip(names, cells, strict=True)))
                    return _Header(number - 1, separator, names)
                if separator != " " and len(first) == len(cells) > 1:
                    names = _names(line, separator)
                    self.choose_roles(dict(zip(names, first, strict=True)))
                    return self._checked(_Header(number, separator, names, f"{separator} " in line))
                if separator != " ":
                    found.append((len(cells), -number, cells))
        # The widest line, and of those the first, is likeliest to be meant as the header.
        raise MissingColumns(f"{self.file}: {self.wanted.lacking(max(found)[-1])}")

    def _checked(self, header: _Header) -> _Header:
        counts = Counter(header.names)
        if twice := [name for name in self.roles.names if counts[name] > 1]:
            raise self.error(header.line, f"the column {twice[0]} is repeated; keep one")
        return header


def _commonest_shape(lines: list[str]) -> tuple[str, int]:
    """Find the separator that gives the most lines one number of cells, and that number."""
    shapes = Counter(
        (separator, len(row))
        for separator in _SEPARATORS
        for row in _reader(lines, separator, skipinitialspace=True)
        if len(row) > 1
    )
    return max(shapes, key=lambda shape: (shapes[shape], shape[1]), default=(",", 0))


def _reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    if separator != " ":
        return csv.reader(lines, delimiter=separator, **options)
    # A file's name may hold spaces, so only those after its extension separate cells.
    parts = (
        re.split(r"(?<=\.\w{3})\s+|(?<=\.\w{4})\s+", line.strip(), maxsplit=1) for line in lines
    )
    tabbed = ("\t".join([name, *" ".join(rest).split()]) for name, *rest in parts)
    return csv.reader(tabbed, delimiter="\t", quoting=csv.QUOTE_NONE)


def _split(line: str, separator: str) -> list[str]:
    cells: list[str] = next(_reader([line], separator, skipinitialspace=True), [])
    if separator in quoting.RARELY_QUOTED and cells and cells[-1].endswith(("\n", "\r")):
        cells = line.split(separator)  # A quote was left open, so it is no quoting.
    return list(map(_cleaned, cells))


def _names(line: str, separator: str) -> list[str]:
    return [cell.lower() for cell in _split(line, separator)]


def _cleaned(cell: str) -> str:
    return (cell if cell.isascii() and cell.isprintable() else cell.translate(_INVISIBLE)).strip()
