"""Find the images that a table lists. Light, since the planner needs it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from crosstrain.data.sources import naming
from crosstrain.data.sources.naming import ListedImage, canonical, some_of, split_hinted
from crosstrain.data.sources.tables.table import Table
from crosstrain.errors import CrosstrainError

_ROWS_TRIED = 20
_FOLDERS_TRIED = 200


class TableListing:
    """Iterate for the images, in the table's order. Warnings go to the table's."""

    def __init__(self, table: Table, root: Path | None = None, within: Path | None = None) -> None:
        """`within` confines a downloaded table to the folder that it came in."""
        self._table, self._root, self._within = table, root, within
        self._folder = str(root or table.file.parent)
        self._spellings: dict[str, dict[str, list[str]]] = {}

    def __iter__(self) -> Iterator[ListedImage]:
        if self._root is None:
            self._find_root()
        elif not self._root.is_dir():
            raise CrosstrainError(f"root: {self._root}: no such folder")
        for row in self._table:
            label = "\t".join((row.class_name, *row.labels[1:]))
            yield ListedImage(row.split, label, self._locate(row.inputs[0], row.line))

    def _find_root(self) -> None:
        """Find the folder that the paths start from: the table's own, or one inside it."""
        rows, own = list(islice(self._table, _ROWS_TRIED)), self._table.file.parent

        def found_in(folder: Path) -> int:
            self._folder = str(folder)
            return sum(os.path.lexists(self._locate(row.inputs[0], row.line)) for row in rows)

        if found_in(own):
            return
        inside = (each for pattern in ("*/", "*/*/") for each in sorted(own.glob(pattern)))
        folders = (
            each for each in inside if not naming.is_junk(each.name) and not each.is_symlink()
        )
        holders = [f for f in islice(folders, _FOLDERS_TRIED) if found_in(f) > len(rows) / 2]
        # Numbered files may stand under the same names in the folder of each split.
        split = self._table.split or split_hinted(self._table.file.stem) or "train"
        holders = [f for f in holders if split_hinted(f.name) == split] or holders
        if len(holders) > 1:
            raise CrosstrainError(
                f"{self._table.file}: the files that it lists are in each of {some_of(holders)}; "
                f"say which is meant, as in `root: {holders[0]}`"
            )
        self._folder = str(holders[0] if holders else own)

    def _locate(self, written: str, line: int) -> str:
        # Names on disk are UTF-8, even where the locale is plain ASCII.
        path = os.fsdecode(written.replace("\\", "/").encode())
        if "\0" in path:
            raise self._table.error(line, "the path holds a null character")
        found = self._from_root(path)
        if not os.path.lexists(found):
            other = self._respelled(path) or self._moved(path) or self._completed(path, line)
            found = other or found
        within = self._within and self._within.resolve()
        if within and not Path(os.path.realpath(found)).is_relative_to(within):
            raise self._table.error(line, f'"{written}" leads outside the download')
        return found

    def _from_root(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._folder}/{path}"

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

    def _completed(self, path: str, line: int) -> str | None:
        """An id is a file's name without its extension."""
        folder, _, stem = self._from_root(path).rpartition("/")
        names = self._names_in(folder or "/").get(f"{canonical(stem).casefold()}/", [])
        if len(names) > 1:
            raise self._table.error(line, f"this may be any of {some_of(sorted(names))}; keep one")
        return f"{folder}/{names[0]}" if names else None

    def _respelled(self, path: str) -> str | None:
        """Windows and macOS find a file whatever its letter case or the form of its accents."""
        found = "" if path.startswith("/") else self._folder
        for part in filter(None, path.split("/")):
            if not os.path.lexists(f"{found}/{part}"):
                matches = self._names_in(found or "/").get(canonical(part).casefold(), [])
                same_case = [each for each in matches if canonical(each) == canonical(part)]
                matches = same_case or matches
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
                if naming.is_image_name(entry.name):
                    # No name holds a slash, so that marks a stem.
                    names[f"{canonical(entry.stem).casefold()}/"].append(entry.name)
        return self._spellings[folder]
