"""Read the rows of a CSV file, as people write it. Light, since the planner needs it."""

import codecs
import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from crosstrain.data.sources.naming import canonical, is_image_name, some_of, split_named
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_LONGEST_CELL = 1 << 26
_LARGEST_FLOAT32 = 3.4e38


class Row(NamedTuple):
    line: int
    split: str
    inputs: tuple[str, ...]
    """They are one path, one text, or the features."""
    labels: tuple[str, ...]

    @property
    def class_name(self) -> str:
        # Spreadsheets turn the label 3 into 3.0. But 3,000 may be three thousand.
        return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", canonical(self.labels[0]))


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    is_spaced: bool
    """A space follows each separator."""


class CsvTable:
    """Iterate for the rows, in the file's order; `warnings` is complete after that."""

    def __init__(
        self, file: Path, dataset: Dataset, split: str = "", *, is_labelled: bool = True
    ) -> None:
        """With `split`, the whole file is that split."""
        self.file, self._dataset = file, dataset
        columns, usual = dataset.columns, "text" if dataset.has_tokens else "path"
        self._inputs = _lowered(*columns.features or (columns.text or columns.path or usual,))
        self._labels = _lowered(*columns.label) if is_labelled else []
        (self._split_column,) = _lowered(columns.split or "split")
        self._split = split if is_labelled else "test"
        self._needed = [*self._inputs, *self._labels]
        self._needed += [self._split_column] if columns.split and not self._split else []
        self._text = self._inputs[0] if dataset.has_tokens else None
        self.warnings: list[str] = []

    def __iter__(self) -> Iterator[Row]:
        count, self.warnings = 0, []
        for line, cells in self._rows():
            count += 1
            for column in (*self._inputs, *self._labels):
                if not cells[column].strip():
                    raise self.error(line, f"the {column} is empty; fill it in or remove the row")
            written = self._split or cells.get(self._split_column, "train")
            if (split := split_named(written)) is None:
                raise self.error(line, f'the split is "{written}"; use train, val or test')
            if count == 1 and not self._split and self._split_column not in cells:
                self._doubt_other_columns(cells)
            inputs, labels = (
                tuple(cells[c] for c in each) for each in (self._inputs, self._labels)
            )
            yield Row(line, split, inputs, labels)
        if not count:
            has_images = not (self._text or self._dataset.columns.features)
            raise CrosstrainError(f"{self.file}: lists no {'images' if has_images else 'examples'}")

    def numbers(self, line: int, cells: tuple[str, ...]) -> Iterator[float]:
        for cell in cells:
            if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
                raise self.error(line, f'"{cell}" may be a fraction or thousands; drop the comma')
            try:
                value = float(cell.replace(",", ".").replace("−", "-"))
            except ValueError:
                value = math.nan
            if not abs(value) < _LARGEST_FLOAT32:
                raise self.error(line, f'"{cell}" is not a finite number')
            yield value

    def error(self, line: int, cause: str) -> CrosstrainError:
        return CrosstrainError(f"{self.file}: line {line}: {cause}")

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        line = 0
        csv.field_size_limit(_LONGEST_CELL)
        try:
            encoding = self._dataset.encoding or self._encoding()
            with self.file.open(newline="", encoding=encoding) as text:
                header = self._header(list(islice(text, _TITLE_LINES)))
                text.seek(0)
                # A text may hold line breaks, so only a strict reader can find its open quote.
                rows = csv.reader(
                    islice(text, header.line, None),
                    delimiter=header.separator,
                    skipinitialspace=header.is_spaced or not self._text,
                    strict=bool(self._text),
                )
                line = header.line + 1
                for row in rows:
                    if cells := self._cells(row, header, line):
                        yield line, cells
                    line = header.line + rows.line_num + 1
        except OSError as error:
            raise CrosstrainError(f"{self.file}: {error.strerror}") from None
        except (csv.Error, UnicodeError) as error:
            if self._text and isinstance(error, csv.Error):
                cause = "put quotes round a text that starts with one, and double those inside it"
                raise self.error(line, f"a quote is not closed; {cause}") from None
            raise CrosstrainError(f"{self.file}: not valid CSV ({error})") from None

    def _cells(self, row: list[str], header: _Header, line: int) -> dict[str, str]:
        cells = [_cleaned(cell) for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == header.names:
            return {}
        # A text may well start with a hashtag, and must not vanish for want of a label.
        if cells[0].startswith("#") and not any(cells[1:]) and header.names[0] != self._text:
            return {}
        if any(cells[len(header.names) :]):
            raise self.error(
                line,
                f"has more cells than the header; put quotes round a cell that holds "
                f"{header.separator!r}",
            )
        named = dict(zip(header.names, cells + [""] * len(header.names), strict=False))
        # An open quote swallows the rows below it, in whichever column it stands.
        for name, cell in named.items():
            if name != self._text and ("\n" in cell or "\r" in cell):
                below = header.separator.join(cell.splitlines()[1:]).split(header.separator)
                if name in (*self._needed, self._split_column) or any(map(is_image_name, below)):
                    raise self.error(line, f"a quote in the column {name} is not closed")
        if self._text and named[self._text]:
            named[self._text] = re.sub(r"\r\n?", "\n", row[header.names.index(self._text)])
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
                self.warnings.append(f"{self.file} is not UTF-8, and was read as Windows-1252")
                return "cp1252"
        return "utf-8-sig"

    def _header(self, lines: list[str]) -> _Header:
        found: list[tuple[int, int, int, list[str]]] = [(0, 0, 0, [])]
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS:
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [_cleaned(cell).lower() for cell in row]
                if {*self._needed} <= {*names}:
                    read = (*self._needed, self._split_column)
                    if twice := [name for name in read if names.count(name) > 1]:
                        raise self.error(number, f"the column {twice[0]} is repeated; keep one")
                    return _Header(number, separator, names, f"{separator} " in line)
                found.append((len({*self._needed} & {*names}), len(row), -number, row))
        raise self._lacks_header(max(found)[-1])

    def _lacks_header(self, found: list[str]) -> CrosstrainError:
        wanted = " and ".join(filter(None, (", ".join(self._needed[:-1]), self._needed[-1])))
        return CrosstrainError(
            f"{self.file}: expected a header with the columns {wanted}, and optionally split; "
            f"found {some_of(found, 10) or 'nothing'}. To name others, set `columns`, as in "
            "`columns: {text: sentence, label: topic}`"
        )

    def _doubt_other_columns(self, cells: dict[str, str]) -> None:
        for name, value in cells.items():
            if name not in self._needed and split_named(value):
                self.warnings.append(
                    f'the column "{name}" of {self.file} is ignored; name it split to use it'
                )


def _lowered(*names: str) -> list[str]:
    return [name.strip().lower() for name in names]


def _cleaned(cell: str) -> str:
    return (cell if cell.isascii() and cell.isprintable() else cell.translate(_INVISIBLE)).strip()
