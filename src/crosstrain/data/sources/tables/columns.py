"""Tell which of a table's columns hold the inputs, the labels and the split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from crosstrain.data.sources.naming import is_image_name, some_of, split_named
from crosstrain.study.datasets import Dataset

Cell = str | bytes
"""A cell's text, or the bytes of an image that is inside its table."""

_FILES = "file_name filename file filepath file_path image_path img_path image image_file img"
_IDS = "image_name img_name image_id imageid img_id id name"
_LABELS = "labels class class_name category target y"
INDICES = ("", "index", "idx", "unnamed: 0")


class Number(str):
    """A cell that its file stores as a number, so that its point is surely a decimal one."""


class Listed(str):
    """A cell that its file stores as a list, written as JSON."""


class Absent(str):
    """A cell that its line ends before, as a footer's or a cut-off line's do."""


class Roles(NamedTuple):
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    split: str | None
    is_guess: bool = False
    """The label's column is merely the only one left."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, *self.labels, *filter(None, [self.split]))


@dataclass(frozen=True)
class Wanted:
    dataset: Dataset
    is_labelled: bool = True
    has_splits: bool = True

    @cached_property
    def texts(self) -> tuple[str, ...]:
        return self._inputs if self.dataset.has_tokens else ()

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return _lowered(*self.dataset.columns.features or ())

    @cached_property
    def categories(self) -> tuple[str, ...]:
        return _lowered(*self.dataset.columns.categories or ())

    def by_name(self, names: Sequence[str]) -> Roles | None:
        """Find the columns that the study names, or else `path` and `label`."""
        roles = Roles(self._inputs, self._labels, self._split(names))
        return roles if {*roles.names} <= {*names} else None

    def by_look(self, first: Mapping[str, Cell]) -> Roles | None:
        """Find the columns that the study leaves unnamed, by usual names and the first row."""
        columns, names = self.dataset.columns, list(first)
        inputs, labels, split = self._inputs, self._labels, self._split(names)
        if not (columns.path or columns.image or columns.vector or self.texts or "path" in names):
            images = [
                n for n, cell in first.items() if isinstance(cell, bytes) or is_image_name(cell)
            ]
            files, ids = ([n for n in names if n in usual.split()] for usual in (_FILES, _IDS))
            embedded = [name for name in images if isinstance(first[name], bytes)]
            inputs = tuple(next(filter(None, (embedded, images, files, ids)), ()))
            if len(inputs) != 1:
                return None
        is_guess = False
        if labels and not columns.label and "label" not in names:
            taken = {*inputs, split, *INDICES, *_FILES.split(), *_IDS.split()}
            left = [n for n in names if n not in taken and not split_named(str(first[n]))]
            usual = [name for name in left if name in _LABELS.split()]
            labels, is_guess = tuple(usual or left), not usual
            if len(labels) != 1:
                return None
        roles = Roles(inputs, labels, split, is_guess)
        return roles if {*roles.names} <= {*names} else None

    def lacking(self, found: Sequence[str]) -> str:
        needed = Roles(self._inputs, self._labels, self._split(())).names
        present = {name.lower() for name in found}
        if self.dataset.columns.vector and not present.isdisjoint(needed):
            absent = some_of([name for name in needed if name not in present])
            return f"has no column {absent}; its columns are {some_of(found, 20)}"
        listed = " and ".join(filter(None, (", ".join(needed[:-1]), needed[-1])))
        return (
            f"expected a header with the columns {listed}, and optionally split; found "
            f"{some_of(found, 10) or 'nothing'}. Say which to read, as in "
            "`columns: {path: file, label: breed}`, `columns: {text: sentence, label: topic}` or "
            "`columns: {features: [area, rooms], label: price}`"
        )

    @cached_property
    def _inputs(self) -> tuple[str, ...]:
        columns, usual = self.dataset.columns, "text" if self.dataset.has_tokens else "path"
        return _lowered(
            *columns.vector or columns.texts or [columns.image or columns.path or usual]
        )

    @property
    def _labels(self) -> tuple[str, ...]:
        return _lowered(*self.dataset.columns.label or ["label"]) if self.is_labelled else ()

    def _split(self, names: Sequence[str]) -> str | None:
        if not (self.is_labelled and self.has_splits):
            return None
        named = self.dataset.columns.split
        return _lowered(named)[0] if named else "split" if "split" in names else None


def _lowered(*names: str) -> tuple[str, ...]:
    return tuple(name.strip().lower() for name in names)
