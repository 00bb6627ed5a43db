"""How each kind of dataset or loader gives its examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from crosstrain.data.roles import LABEL
from crosstrain.errors import CrosstrainError
from crosstrain.importers.datasets import tf_data
from crosstrain.importers.datasets.endless import endless, finite

_DEFAULT_COLLATES = (
    "default_collate",
    "default_convert",
    "default_collate_fn",
    "default_convert_fn",
)


@dataclass(frozen=True)
class Split:
    """A split as the user's code gives it. Their loader's workers and shuffling are left out."""

    data: Any
    is_indexed: bool = False
    sampler: Iterable[Any] | None = None
    """Gives the indices that a loader takes, singly or in lists."""
    collate: Callable[[Any], Any] | None = None
    batch_size: int = 1
    """How many examples go to `collate` at once."""
    has_batches: bool | None = None
    """Whether its items, once collated, are batches. None where only their shapes can tell."""
    dropped: int = 0
    """How many examples a pass may leave out, for want of a whole batch."""
    is_bounded: bool = False

    def indices(self) -> Sequence[Any]:
        if self.sampler is None:
            return range(len(self.data))
        one, other = (self._sampled(self.sampler) for _ in range(2))
        # A sampler that shuffles has no order of its own to keep.
        return one if np.array_equal(one, other) else np.sort(one)  # type: ignore[return-value]

    def _sampled(self, sampler: Iterable[Any]) -> np.ndarray:
        lists = (each if isinstance(each, list) else [each] for each in finite(sampler))
        return np.fromiter((index for each in lists for index in each), np.int64)


def opened(data: Any, is_padded: bool) -> Split:
    if _is_a(data, "DataLoader", "torch", "paddle"):
        return _of_loader(data, is_padded)
    if _is_a(data, "DatasetV2", "tensorflow"):
        data, batch = tf_data.unwrapped(data)
        return Split(
            tf_data.Elements(data),
            has_batches=batch is not None,
            dropped=batch or 0,
            is_bounded=tf_data.is_bounded(data),
        )
    if _is_a(data, "IterableDataset", "datasets"):
        _refuse_repeats(data._ex_iterable)
        return Split(data, has_batches=False)
    is_columns = isinstance(data, Mapping) and 0 not in data or _is_a(data, "DataFrame", "pandas")
    if is_columns or isinstance(data, tuple) and len(data) < 4 and all(map(_is_array, data)):
        raise CrosstrainError(
            f"it is a {type(data).__name__} of whole columns; return its examples, as "
            "`list(zip(inputs, labels))` does"
        )
    is_stream = _is_a(data, "IterableDataset", "torch", "paddle")
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream:
        if _is_a(data, "PyDataset", "keras"):
            return Split(data, is_indexed=True, has_batches=True)
        is_single = _is_a(data, "Dataset", "torch", "paddle", "datasets")
        return Split(data, is_indexed=True, has_batches=False if is_single else None)
    if isinstance(data, Iterable):
        inner = (
            e
            for e in getattr(data, "__dict__", {}).values()
            if _is_a(e, "DataLoader", "torch", "paddle")
        )
        wraps_loader = hasattr(data, "__len__") and any(len(each) == len(data) for each in inner)
        is_loading = _is_a(data, "_BaseDataLoaderIter", "torch")
        return Split(data, has_batches=True if wraps_loader or is_loading else None)
    raise CrosstrainError(
        f"it is a {type(data).__name__}, which gives no examples; return an iterable, a dataset "
        "or a loader"
    )


def _of_loader(loader: Any, is_padded: bool) -> Split:
    batches = loader.batch_sampler
    if not type(loader).__iter__.__module__.startswith(("torch.", "paddle.")):
        return Split(loader, has_batches=batches is not None, dropped=(loader.batch_size or 1) - 1)
    split = opened(loader.dataset, is_padded)
    collate = loader.collate_fn
    if getattr(collate, "__name__", "") in _DEFAULT_COLLATES:
        collate = None
    if batches is None or not getattr(loader, "auto_collate_batch", True):
        sampler = getattr(loader, "sampler", None) if split.is_indexed else None
        if _is_a(sampler, "BatchSampler", "torch"):
            return Split(loader, has_batches=True, dropped=sampler.batch_size - 1)
        whole = replace(split, sampler=sampler, has_batches=None)
        return replace(whole, collate=collate and (lambda items: collate(items[0])))
    if split.is_indexed:
        # The sampler inside gives the examples that `drop_last` would lose.
        is_plain = type(batches).__name__ == "BatchSampler"
        split = replace(split, sampler=batches.sampler if is_plain else batches)
        if type(split.sampler).__name__ in ("SequentialSampler", "SequenceSampler"):
            split = replace(split, sampler=None)
    if collate is None:
        return replace(split, has_batches=False)
    # Alone in its batch, an example is not padded, and keeps its own length.
    size = 1 if is_padded else getattr(batches, "batch_size", None) or 1
    return replace(split, collate=collate, batch_size=size, has_batches=True)


def in_lists(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while found := list(islice(iterator, size)):
        yield found


def class_names(data: Any) -> dict[str, tuple[str, ...]]:
    """Find the names of each field's classes, also through a loader or a subset."""
    if _is_a(data, "DatasetInfoMixin", "datasets"):
        features = (data.features or {}).items()
        return {name: tuple(each.names) for name, each in features if hasattr(each, "names")}
    for attribute in ("classes", "class_names"):
        if isinstance(names := getattr(data, attribute, None), list | tuple | np.ndarray):
            # Some datasets keep each example's class under this name.
            if len(set(names := tuple(map(str, names)))) == len(names):
                return {LABEL: names}
    inner = getattr(data, "dataset", None)
    return {} if inner is None or inner is data else class_names(inner)


def is_dataset(data: Any) -> bool:
    names = ("Dataset", "IterableDataset", "DatasetV2", "DataLoader")
    return isinstance(data, Iterator) or any(_is_a(data, name, "") for name in names)


def _refuse_repeats(examples: Any) -> None:
    while examples is not None and not type(examples).__name__.startswith("Take"):
        if getattr(examples, "num_times", 1) is None:
            raise endless("it has `repeat(None)`")
        examples = getattr(examples, "ex_iterable", None)


def _is_a(value: Any, name: str, *packages: str) -> bool:
    """Tell a framework's class by its name, without importing the framework."""
    kinds = type(value).__mro__
    return any(each.__name__ == name and each.__module__.startswith(packages) for each in kinds)


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))
