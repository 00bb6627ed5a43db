"""Go once through a split, and name the example at which anything fails."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from crosstrain.data.fields.spool import Example
from crosstrain.data.fields.storing import thinned
from crosstrain.errors import CrosstrainError
from crosstrain.importers.datasets import tf_data
from crosstrain.importers.datasets.endless import finite
from crosstrain.importers.datasets.examples import fields_of, taken_apart
from crosstrain.importers.datasets.splits import Split
from crosstrain.importers.user_code import ModelFailed, user_traceback


@contextmanager
def failing_at(place: Callable[[], object]) -> Iterator[None]:
    """Name the place of a failure, and show the frames of the user's code."""
    try:
        with user_traceback():
            yield
    except CrosstrainError as error:
        text = str(error)
        if isinstance(error, ModelFailed):
            text = "the dataset's own code failed:\n" + text.partition("\n")[2]
            if isinstance(error.__context__, ModuleNotFoundError):
                text += "\n  if that is a package, add it to the dataset's `packages`"
        raise CrosstrainError(f"{place()}: {text}") from None


@dataclass
class Walk:
    """An iterable of a split's examples, each with its index."""

    name: str
    split: Split
    left_out: set[str]
    """Takes the names of the fields that hold no numbers."""
    samples: Sequence[int] = ()
    """A split with indices is thinned to each of these sizes in turn, the same way every time."""
    is_in_place: bool = False
    """Whether every pass has each example once, and at the same position."""
    _index: int | None = None

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        count = 0
        with failing_at(
            lambda: self.name if self._index is None else f"{self.name}[{self._index}]"
        ):
            for indices, items in self._indexed() if self.split.is_indexed else self._streamed():
                examples = self._examples(items)
                own = (
                    indices
                    if len(indices) == len(examples)
                    else range(count, count + len(examples))
                )
                yield from zip(own, examples, strict=True)
                self._index = count = count + len(examples)

    def _streamed(self) -> Iterator[tuple[Sequence[int], list[Any]]]:
        iterate: Any = tf_data.elements if self.split.is_tf_data else iter
        items = finite(self.split.data, self.split.is_bounded, iterate)
        self._index = 0
        while group := list(islice(items, self.split.batch_size)):
            yield (), group

    def _indexed(self) -> Iterator[tuple[Sequence[int], list[Any]]]:
        split, indices = self.split, self._indices()
        sizes = (-(-size // split.batch_size) for size in self.samples)
        for start in thinned(range(0, len(indices), split.batch_size), sizes):
            own, items = [int(each) for each in indices[start : start + split.batch_size]], []
            for self._index in own:
                items.append(split.data[self._index])
            yield own, items

    def _indices(self) -> Any:
        # A batch may mix or reorder its examples.
        is_single = self.split.collate or not self.split.has_batches
        self.is_in_place = bool(is_single) and self.split.batch_size == 1
        if (sampler := self.split.sampler) is None:
            return range(len(self.split.data))
        one, other = _sampled(sampler), _sampled(sampler)
        # A sampler that shuffles has no order of its own to keep.
        if not np.array_equal(one, other):
            one.sort()
            other.sort()
        self.is_in_place &= np.array_equal(one, other) and len(np.unique(one)) == len(one)
        return one

    def _examples(self, items: list[Any]) -> list[Example]:
        split = self.split
        item = split.collate(items) if split.collate else items[0]
        if split.collate and split.has_batches and _is_unstacked(item, items):
            return [fields_of(each, self.left_out) for each in items]
        fields = fields_of(item, self.left_out, bool(split.has_batches))
        if not split.has_batches:
            return [fields]
        return taken_apart(fields, len(items) if split.collate else None)


def _sampled(sampler: Iterable[Any]) -> np.ndarray:
    lists = (each if isinstance(each, list) else np.ravel(each) for each in finite(sampler))
    return np.fromiter((index for each in lists for index in each), np.int64)


def _is_unstacked(batch: Any, items: list[Any]) -> bool:
    """Recognise a `collate_fn` that gives its list back, or only `zip(*batch)`."""
    if not isinstance(batch, list | tuple) or not batch:
        return False
    is_zipped = all(isinstance(each, list | tuple) and len(each) == len(items) for each in batch)
    is_tuple = isinstance(items[0], list | tuple)
    return batch[0] is items[0] or (is_zipped and is_tuple and batch[0][0] is items[0][0])
