"""What every reader gives: labelled examples in the source's own order, not yet decoded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from crosstrain.data.sources.naming import SPLITS
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Floats, TableEncoding

TRAIN, VALIDATION, TEST = (SPLITS.index(name) for name in ("train", "validation", "test"))
UNUSED = len(SPLITS)
BLOCK = 1 << 15
"""Per-example bookkeeping is done this many at a time, so that the heap stays flat."""
_ROWS_AT_ONCE = 256
Range = tuple[float, float]


@dataclass(frozen=True)
class Form:
    """The size, channels and range to convert examples to. None leaves one to the data."""

    size: tuple[int, int] | None = None
    fit: str = "stretch"
    channels: int | None = None
    pixel_range: Range | None = None
    background: str = "white"
    stored: Floats | Literal["bytes"] | None = None
    """How a trained model's own arrays were stored."""
    encoding: TableEncoding | None = None


class Rows(ABC):
    """A source's examples, read on demand. Only image files can be broken, or grey in RGB."""

    is_grey = False
    """Whether all that was read has three equal channels that stand for one."""

    @property
    def fields(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """For each further input, a function that reads it for some examples."""
        return {}

    @abstractmethod
    def name(self, index: int) -> str:
        """Say how a message refers to one example."""

    @abstractmethod
    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        """Yield the examples at these ascending indices, in batches of one shape."""

    def fit(self, training: Callable[[], Iterable[np.ndarray]]) -> TableEncoding | None:
        """Work out how to encode examples, from the indices of those that train."""
        return None

    def find_broken(self, count: int, form: Form) -> dict[int, str]:
        """Return the cause for each example that cannot be read."""
        return {}

    def warnings(self, trains: bool) -> Iterable[str]:
        """Warn of what reading threw away. Refuse what is ruined, if a model `trains` on it."""
        return ()


class Targets(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray
    """Float32, with a row for each example."""


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    labels: np.ndarray
    """An int32 index into `classes` for each example."""
    splits: np.ndarray
    """A uint8 TRAIN, VALIDATION, TEST or UNUSED for each example."""
    rows: Rows
    warnings: tuple[str, ...] = ()
    targets: Targets | None = None
    """For regression and multi_label. All examples are of one class, so nothing is stratified."""
    floats: Floats | None = None
    corrections: tuple[str, ...] = ()
    """The faults that version 0.2 made in reading this source."""

    @property
    def fields(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """For each field but the inputs, a function that reads it for some examples."""
        if self.targets:
            return {LABELS: self.targets.values.__getitem__} | self.rows.fields
        return {LABELS: lambda block: self.labels[block].astype(np.int64)} | self.rows.fields

    def indices(self, split: int) -> Iterator[np.ndarray]:
        """Yield the indices of one split's examples, ascending, a block at a time."""
        for start, block in in_blocks(self.splits):
            if len(found := np.flatnonzero(block == split)):
                yield found + start

    def class_counts(self, split: int) -> np.ndarray:
        counts = np.zeros(len(self.classes), np.int64)
        for indices in self.indices(split):
            counts += np.bincount(self.labels[indices], minlength=len(counts))
        return counts

    def with_classes(self, classes: tuple[str, ...]) -> "Source":
        """Renumber the labels, in place, so that they index `classes`."""
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array([numbers.get(name, 0) for name in self.classes], np.int32)
        for _, block in in_blocks(self.labels):
            block[:] = table[block]
        return replace(self, classes=classes)


def in_blocks(values: np.ndarray, size: int = BLOCK) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each block of rows with its offset. A block has at least one row."""
    for start in range(0, len(values), step := max(1, size)):
        yield start, values[start : start + step]


def in_batches(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut blocks of indices small enough to read wide rows by."""
    return (indices for block in blocks for _, indices in in_blocks(block, _ROWS_AT_ONCE))


def split_numbers(counts: Mapping[str, int]) -> np.ndarray:
    """Make a source's `splits`, where one split's examples follow another's."""
    numbers = np.array([SPLITS.index(split) for split in counts], np.uint8)
    return np.repeat(numbers, list(counts.values()))
