"""Find the images that a table lists. Light, since the planner needs it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from crosstrain.data.sources.csv_table import CsvTable
from crosstrain.data.sources.naming import ListedImage, canonical


class CsvListing:
    """Iterate for the images, in the table's order. Its warnings go to the table's."""

    def __init__(self, table: CsvTable, *, within: Path | None = None) -> None:
        """`within` confines a downloaded manifest to the folder that it came in."""
        self._table, self._within = table, within
        self._folder = str(table.file.parent)
        self._spellings: dict[str, dict[str, list[str]]] = {}

    def __iter__(self) -> Iterator[ListedImage]:
        for row in self._table:
            label = "\t".join((row.class_name, *row.labels[1:]))
            yield ListedImage(row.split, label, self._locate(row.inputs[0], row.line))

    def _locate(self, written: str, line: int) -> str:
        # Names on disk are UTF-8, even where the locale is plain ASCII.
        path = os.fsdecode(written.replace("\\", "/").encode())
        if "\0" in path:
            raise self._table.error(line, "the path holds a null character")
        found = path if path.startswith("/") else f"{self._folder}/{path}"
        if not os.path.lexists(found):
            found = self._respelled(path) or self._moved(path) or found
        within = self._within and self._within.resolve()
        if within and not Path(os.path.realpath(found)).is_relative_to(within):
            raise self._table.error(line, f'"{written}" leads outside the download')
        return found

    def _moved(self, path: str) -> str | None:
        """Find a full Windows path by its longest ending that exists beside the manifest."""
        if not re.match(r"[A-Za-z]:/|//", path):
            return None
        parts = path.split("/")
        for start in range(1, len(parts)):
            if parts[start] and (found := self._respelled("/".join(parts[start:]))):
                note = f"{self._table.file} has full Windows paths, which were looked for beside it"
                if note not in self._table.warnings:
                    self._table.warnings.append(note)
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
