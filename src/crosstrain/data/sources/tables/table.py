"""A table's rows, whatever the format of its file. Light, since the planner needs it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from crosstrain.data.sources.naming import canonical, split_hinted, split_named
from crosstrain.data.sources.tables.columns import Absent, Cell, Listed, Roles, Wanted
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "false", "no", "f", "n"), False),
}
_OTHER_FORMATS = {b"PAR1": ("Parquet", "parquet"), b'{"': ("JSON Lines", "jsonl")}


class MissingColumns(CrosstrainError):
    """A table lacks the columns that are to be read."""


def class_named(cell: str) -> str:
    # Spreadsheets turn the label 3 into 3.0. But 3,000 may be three thousand.
    return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", canonical(cell))


def flag_in(cell: str) -> bool | None:
    """Read 1 or 0, true or false, or yes or no."""
    if cell in _FLAGS:
        return _FLAGS[cell]
    return _FLAGS.get(re.sub(r"^([01])([.,]0+)?(e\+?0+)?$", r"\1", cell.lower()))


class Row(NamedTuple):
    line: int
    split: str
    inputs: tuple[Any, ...]
    """One path, one image's bytes, one text or two, or the numbers and then the categories."""
    labels: tuple[str, ...]

    @property
    def class_name(self) -> str:
        return class_named(self.labels[0])


class Table(ABC):
    """Iterate for the rows, in the file's order; `warnings` is complete after that."""

    unit = "line"
    separator = ""
    roles: Roles

    def __init__(
        self,
        file: Path,
        dataset: Dataset,
        split: str = "",
        *,
        is_labelled: bool = True,
        takes_lists: bool = False,
    ) -> None:
        """With `split`, the whole file is that split. With `takes_lists`, a label may be empty."""
        self.file, self.dataset, self.split, self.takes_lists = file, dataset, split, takes_lists
        self.wanted = Wanted(dataset, is_labelled, has_splits=not split)
        self.warnings: list[str] = []
        self.corrections: set[str] = set()
        """The faults that version 0.2 made in reading this table."""

    @abstractmethod
    def records(self) -> Iterator[tuple[int, Mapping[str, Cell]]]:
        """Set `roles`, and then yield each row's number and its cells, by lower-case name."""

    @abstractmethod
    def all_cells(self) -> Iterator[Mapping[str, Cell]]:
        """Yield each row under the names that the file has, before any column has a role."""

    def __iter__(self) -> Iterator[Row]:
        count, self.warnings = 0, []
        with self.reading():
            for line, cells in self.records():
                roles, count = self.roles, count + 1
                if count == 1:
                    self._warn_of_columns(cells)
                labels = tuple(self.label(line, name, cells.get(name, "")) for name in roles.labels)
                # `Numbers` judges an empty number, and an empty category is one of its own.
                needed = () if self.dataset.columns.vector else roles.inputs
                for column in (*needed, *(() if self.takes_lists else roles.labels)):
                    if not cells.get(column, "").strip():
                        cause = f"the {column} is empty; fill it in or remove the row"
                        raise self.error(line, cause)
                for column in roles.names:
                    if isinstance(cell := cells.get(column), Listed):
                        self._check_list(line, column)
                    if isinstance(cell, Absent) and column != roles.split:
                        cause = f"the {column} is empty, and the line ends before its cell"
                        raise self.error(line, f"{cause}; complete the row or remove it")
                inputs = tuple(cells.get(column, "") for column in roles.inputs)
                yield Row(line, self._split_of(line, cells), inputs, labels)
        if not count:
            kind = "images" if self.dataset.may_have_images else "examples"
            raise CrosstrainError(f"{self.file}: lists no {kind}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Explain why the file cannot be read."""
        try:
            yield
        except OSError as error:
            raise CrosstrainError(f"{self.file}: {error.strerror or error}") from None
        except UnicodeError:
            raise CrosstrainError(
                f"{self.file}: not {self.dataset.encoding or 'UTF-8'} text; name its `encoding`, "
                "such as gbk for Chinese or shift_jis for Japanese"
            ) from None

    def label(self, line: int, column: str, cell: Cell) -> str:
        return cell if isinstance(cell, str) else str(cell)

    @property
    def lists_files(self) -> bool:
        if not self.dataset.may_have_images:
            return False
        return not self.dataset.parquet or isinstance(next(iter(self)).inputs[0], str)

    def place(self, line: int) -> str:
        return f"{self.file}: {self.unit} {line}"

    def error(self, line: int, cause: str) -> CrosstrainError:
        return CrosstrainError(f"{self.place(line)}: {cause}")

    def choose_roles(self, first: Mapping[str, Cell]) -> None:
        if not (roles := self.wanted.by_name(list(first)) or self.wanted.by_look(first)):
            raise MissingColumns(f"{self.file}: {self.wanted.lacking(list(first))}")
        self.roles = roles

    def refuse_other_formats(self) -> None:
        with self.file.open("rb") as file:
            start = file.read(4)
        for magic, (name, source) in _OTHER_FORMATS.items():
            if start.startswith(magic) and source != self.dataset.source:
                raise CrosstrainError(f"{self.file}: this is {name}; read it with `{source}: ...`")

    def _check_list(self, line: int, column: str) -> None:
        cause = f"the {column} is a list; give each row one value there"
        if column not in self.roles.labels:
            raise self.error(line, cause)
        if not self.takes_lists:
            raise self.error(line, f"{cause}, or set `objective: multi_label`")

    def _split_of(self, line: int, cells: Mapping[str, Cell]) -> str:
        if (column := self.roles.split) is None:
            return self.split or "train"
        written = str(cells.get(column, ""))
        if (flagged := split_hinted(column)) and written.lower() in _FLAGS:
            other = "test" if flagged == "train" else "train"
            return flagged if _FLAGS[written.lower()] else other
        if (split := split_named(written)) is None:
            raise self.error(line, f'the split is "{written}"; use train, val or test')
        return split

    def _warn_of_columns(self, first: Mapping[str, Cell]) -> None:
        if self.roles.is_guess and not self.roles.labels[0].isdecimal():
            self.warnings.append(
                f'the column "{self.roles.labels[0]}" of {self.file} is taken as the label; '
                "`columns: {label: NAME}` names it outright"
            )
        if self.roles.split or self.split:
            return
        used = set(self.roles.names)
        for name, cell in first.items():
            is_flag = split_hinted(name) and str(cell[:5]).lower() in _FLAGS
            if name not in used and (is_flag or split_named(str(cell[:12]))):
                self.warnings.append(
                    f'the column "{name}" of {self.file} is ignored; to split by it, set '
                    f"`columns: {{split: {name}}}`"
                )
