"""List the images of a CSV manifest, as people write it. Light, since the planner needs it."""

import codecs
import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from crosstrain.data.sources.naming import (
    ListedImage,
    canonical,
    is_image_name,
    some_of,
    split_named,
)
from crosstrain.errors import CrosstrainError

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_COLUMNS = ("path", "label", "split")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


class CsvListing:
    """Iterate for the images, in the file's order; `warnings` is complete after that."""

    def __init__(self, file: Path, *, within: Path | None = None) -> None:
        """`within` confines a downloaded manifest to the folder that it came in."""
        self._file, self._within = file, within
        self._folder = str(file.parent)
        self._spellings: dict[str, dict[str, list[str]]] = {}
        self.warnings: list[str] = []

    def __iter__(self) -> Iterator[ListedImage]:
        count = 0
        for line, cells in self._rows():
            count += 1
            for column in ("path", "label"):
                if not cells.get(column):
                    raise self._error(line, f"the {column} is empty; fill it in or remove the row")
            if (split := split_named(cells.get("split", "train"))) is None:
                raise self._error(line, f'the split is "{cells["split"]}"; use train, val or test')
            if count == 1 and "split" not in cells:
                self._doubt_other_columns(cells)
            # Spreadsheets turn the label 3 into 3.0. But 3,000 may be three thousand.
            label = re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", canonical(cells["label"]))
            yield ListedImage(split, label, self._locate(cells["path"], line))
        if not count:
            raise CrosstrainError(f"{self._file}: lists no images")

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        try:
            with self._file.open(newline="", encoding=self._encoding()) as text:
                header = self._header(list(islice(text, _TITLE_LINES)))
                text.seek(0)
                lines = islice(text, header.line, None)
                rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
                line = header.line + 1
                for row in rows:
                    if cells := self._cells(row, header, line):
                        yield line, cells
                    line = header.line + rows.line_num + 1
        except OSError as error:
            raise CrosstrainError(f"{self._file}: {error.strerror}") from None
        except (csv.Error, UnicodeError) as error:
            raise CrosstrainError(f"{self._file}: not valid CSV ({error})") from None

    def _cells(self, row: list[str], header: _Header, line: int) -> dict[str, str]:
        cells = [_cleaned(cell) for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == header.names:
            return {}
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if is_comment:
            return {}
        if any(cells[len(header.names) :]):
            raise self._error(
                line,
                f"has more cells than the header; put quotes round a cell that holds "
                f"{header.separator!r}",
            )
        named = dict(zip(header.names, cells + [""] * len(header.names), strict=False))
        # An open quote swallows the rows below it, in whichever column it stands.
        for name, cell in named.items():
            if "\n" in cell or "\r" in cell:
                below = header.separator.join(cell.splitlines()[1:]).split(header.separator)
                if name in _COLUMNS or any(map(is_image_name, below)):
                    raise self._error(line, f"a quote in the column {name} is not closed")
        return named

    def _encoding(self) -> str:
        with self._file.open("rb") as file:
            start = file.read(4)
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start.startswith(b"\x1f\x8b"):
                raise CrosstrainError(f"{self._file}: a workbook or an archive; save it as CSV")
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
                self.warnings.append(f"{self._file} is not UTF-8, and was read as Windows-1252")
                return "cp1252"
        return "utf-8-sig"

    def _header(self, lines: list[str]) -> _Header:
        widest: list[str] = []
        for number, line in enumerate(lines, 1):
            for separator in _SEPARATORS:
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [_cleaned(cell).lower() for cell in row]
                if "path" in names and "label" in names:
                    if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                        raise self._error(number, f"the column {twice[0]} is repeated; keep one")
                    return _Header(number, separator, names)
                widest = max(widest, row, key=len)
        raise CrosstrainError(
            f"{self._file}: expected a header with the columns path and label, and optionally "
            f"split; found {some_of(widest, 10) or 'nothing'}"
        )

    def _doubt_other_columns(self, cells: dict[str, str]) -> None:
        for name, value in cells.items():
            if name not in _COLUMNS and split_named(value):
                self.warnings.append(
                    f'the column "{name}" of {self._file} is ignored; name it split to use it'
                )

    def _locate(self, written: str, line: int) -> str:
        # Names on disk are UTF-8, even where the locale is plain ASCII.
        path = os.fsdecode(written.replace("\\", "/").encode())
        if "\0" in path:
            raise self._error(line, "the path holds a null character")
        found = path if path.startswith("/") else f"{self._folder}/{path}"
        if not os.path.lexists(found):
            found = self._respelled(path) or self._moved(path) or found
        within = self._within and self._within.resolve()
        if within and not Path(os.path.realpath(found)).is_relative_to(within):
            raise self._error(line, f'"{written}" leads outside the download')
        return found

    def _moved(self, path: str) -> str | None:
        """Find a full Windows path by its longest ending that exists beside the manifest."""
        if not re.match(r"[A-Za-z]:/|//", path):
            return None
        parts = path.split("/")
        for start in range(1, len(parts)):
            if parts[start] and (found := self._respelled("/".join(parts[start:]))):
                note = f"{self._file} has full Windows paths, which were looked for beside it"
                if note not in self.warnings:
                    self.warnings.append(note)
                return found
        return None

    def _respelled(self, path: str) -> str | None:
        """Windows and macOS find a file whatever its letter case or the form of its accents."""
        found = "" if path.startswith("/") else self._folder
        for part in filter(None, path.split("/")):
            if not os.path.lexists(f"{found}/{part}"):
                matches = self._names_in(found or "/").get(canonical(part).casefold(), [])
                matches = [
                    each for each in matches if canonical(each) == canonical(part)
                ] or matches
                if len(matches) != 1:
                    return None
                part = matches[0]
            found = f"{found}/{part}"
        return found

    def _names_in(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._spellings:
            names = self._spellings[folder] = defaultdict[str, list[str]](list)
            for entry in Path(folder).glob("*"):
                names[canonical(entry.name).casefold()].append(entry.name)
        return self._spellings[folder]

    def _error(self, line: int, cause: str) -> CrosstrainError:
        return CrosstrainError(f"{self._file}: line {line}: {cause}")


def _cleaned(cell: str) -> str:
    return (cell if cell.isascii() and cell.isprintable() else cell.translate(_INVISIBLE)).strip()
