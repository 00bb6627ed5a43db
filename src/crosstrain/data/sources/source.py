"""What every reader gives: labelled examples in the source's own order, not yet decoded."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from crosstrain.data.sources.naming import SPLITS, in_class_order
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Floats

TRAIN, VALIDATION, TEST = (SPLITS.index(name) for name in ("train", "validation", "test"))
UNUSED = len(SPLITS)
BLOCK = 1 << 15
"""Per-example bookkeeping is done this many at a time, so that the heap stays flat."""
Range = tuple[float, float]


@dataclass(frozen=True)
class Form:
    """Examples are converted to this. None leaves that to the data."""

    size: tuple[int, int] | None = None
    fit: str = "stretch"
    channels: int | None = None
    pixel_range: Range | None = None
    background: str = "white"
    stored: Floats | Literal["bytes"] | None = None
    """How a trained model's own arrays were stored."""


class Rows(Protocol):
    def name(self, index: int) -> str:
        """Say how a message refers to one example."""

    def find_broken(self, count: int, form: Form) -> dict[int, str]:
        """Return the cause for each example that cannot be read."""

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        """Yield the examples at these ascending indices, in batches of one shape."""

    def losses(self, trains: bool) -> list[str]:
        """Warn of what reading threw away. Refuse what is ruined, if a model `trains` on it."""

    def is_grey(self) -> bool:
        """Say whether all that was read has three equal channels that stand for one."""


class Targets(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray
    """They are float32, with a row for each example."""


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    labels: np.ndarray
    """It has an int32 index into `classes` for each example."""
    splits: np.ndarray
    """It has a uint8 TRAIN, VALIDATION, TEST or UNUSED for each example."""
    rows: Rows
    warnings: tuple[str, ...] = ()
    targets: Targets | None = None
    """A regression has these. All its examples are of one class, so nothing is stratified."""
    floats: Floats | None = None
    corrections: tuple[str, ...] = ()
    """The faults that version 0.2 made in reading this source."""

    @property
    def fields(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """For each field but the inputs, a function that reads it for some examples."""
        if self.targets:
            return {LABELS: self.targets.values.__getitem__}
        return {LABELS: lambda block: self.labels[block].astype(np.int64)}


class Labelling:
    """It notes each example's split and label as they are listed, in five bytes."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._labels, self._splits = array("i"), array("B")

    def add(self, split: str, label: str) -> None:
        self._labels.append(self._numbers.setdefault(label, len(self._numbers)))
        self._splits.append(SPLITS.index(split))

    def source(self, rows: Rows) -> Source:
        labels = np.frombuffer(self._labels, np.int32)
        classes = sort_classes(labels, self._numbers)
        return Source(classes, labels, np.frombuffer(self._splits, np.uint8), rows)


def indices_of(splits: np.ndarray, split: int) -> Iterator[np.ndarray]:
    """Yield the indices of one split's examples, ascending, a block at a time."""
    for start in range(0, len(splits), BLOCK):
        found = np.flatnonzero(splits[start : start + BLOCK] == split)
        if len(found):
            yield found + start


def class_counts(source: Source, split: int) -> np.ndarray:
    counts = np.zeros(len(source.classes), np.int64)
    for indices in indices_of(source.splits, split):
        counts += np.bincount(source.labels[indices], minlength=len(counts))
    return counts


def sort_classes(labels: np.ndarray, names: Collection[str]) -> tuple[str, ...]:
    """Return the names in class order, and renumber the labels, which index them, to match."""
    classes = in_class_order(names)
    position = {name: index for index, name in enumerate(classes)}
    renumber(labels, [position[name] for name in names])
    return classes


def renumber(labels: np.ndarray, numbers: list[int]) -> None:
    """Replace each label with `numbers[label]`, in place."""
    table = np.array(numbers, np.int32)
    for start in range(0, len(labels), BLOCK):
        labels[start : start + BLOCK] = table[labels[start : start + BLOCK]]
