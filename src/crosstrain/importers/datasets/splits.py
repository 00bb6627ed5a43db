"""Recognise each kind of dataset and loader, by the names of its classes."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from crosstrain.data.roles import LABEL
from crosstrain.errors import CrosstrainError
from crosstrain.importers.datasets import tf_data
from crosstrain.importers.datasets.endless import endless

_LOADING = ("torch", "paddle")


@dataclass(frozen=True)
class Split:
    """Where a split's examples come from. A loader's workers and shuffling are left out."""

    data: Any
    is_indexed: bool = False
    sampler: Iterable[Any] | None = None
    """Gives the indices that a loader takes, singly or in lists."""
    collate: Callable[[list[Any]], Any] | None = None
    batch_size: int = 1
    """How many examples go to `collate` at once."""
    has_batches: bool | None = None
    """Whether its items, once collated, are batches. None where only their shapes can tell."""
    dropped: int = 0
    """How many examples a pass may leave out, for want of a whole batch."""
    is_bounded: bool = False
    is_built_anew: bool = False
    """Whether each pass needs another call of the user's function, as a generator does."""

    @property
    def is_tf_data(self) -> bool:
        return _is_a(self.data, "DatasetV2", "tensorflow")

    def set_epoch(self, epoch: int) -> None:
        # Hugging Face's changes only the order.
        if hasattr(self.data, "set_epoch") and not _is_a(self.data, "IterableDataset", "datasets"):
            self.data.set_epoch(epoch)


def opened(data: Any, is_padded: bool) -> Split:
    if _is_a(data, "DataLoader", *_LOADING):
        return _of_loader(data, is_padded)
    if _is_a(data, "NumpyIterator", "tensorflow"):
        return opened(data._dataset, is_padded)
    if Split(data).is_tf_data:
        data = tf_data.unbatched(data, is_padded)
        return Split(
            data,
            has_batches=tf_data.has_batches(data),
            dropped=tf_data.dropped(data),
            is_bounded=tf_data.is_bounded(data),
            is_built_anew=tf_data.is_built_anew(data),
        )
    if _is_a(data, "IterableDataset", "datasets"):
        _refuse_repeats(data._ex_iterable)
    if _has_columns(data):
        raise CrosstrainError(
            f"it is a {type(data).__name__} of whole columns; return its examples, as "
            "`list(zip(inputs, labels))` does"
        )
    is_stream = _is_a(data, "IterableDataset", *_LOADING, "datasets")
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream:
        if _is_a(data, "PyDataset", "keras"):
            return Split(data, is_indexed=True, has_batches=True)
        is_single = _is_a(data, "Dataset", *_LOADING)
        return Split(data, is_indexed=True, has_batches=False if is_single else None)
    if not isinstance(data, Iterable):
        raise CrosstrainError(
            f"it is a {type(data).__name__}, which gives no examples; return an iterable, or "
            "anything with `__len__` and `__getitem__`"
        )
    has_batches = _wraps_loader(data) or None
    return Split(data, has_batches=has_batches, is_built_anew=isinstance(data, Iterator))


def class_names(data: Any) -> dict[str, tuple[str, ...]]:
    """Find the names of each field's classes, also through a loader or a subset."""
    if _is_a(data, "DatasetInfoMixin", "datasets"):
        features = (data.features or {}).items()
        return {name: tuple(each.names) for name, each in features if hasattr(each, "names")}
    for attribute in ("classes", "class_names"):
        found: Any = getattr(data, attribute, None)
        is_list = isinstance(found, list | tuple) or _is_array(found)
        names = tuple(map(str, found)) if is_list else ()
        # Some datasets keep each example's class under this name.
        if names and len(set(names)) == len(names):
            return {LABEL: names}
    if Split(data).is_tf_data:
        return next(map(class_names, data._inputs()), {})
    inner = getattr(data, "dataset", None)
    return {} if inner is None or inner is data else class_names(inner)


def live_batch_sizes() -> set[int]:
    """Find the sizes of all loaders' batches, which a plain generator may be passing on."""
    kinds = ("DataLoader", "_BatchDataset", "_ParallelBatchDataset", "BatchSampler")
    loaders = (each for each in gc.get_objects() if type(each).__name__ in kinds)
    sizes = (getattr(e, "batch_size", None) or getattr(e, "_batch_size", None) for e in loaders)
    return {int(size) for size in sizes if size is not None}


def is_dataset(data: Any) -> bool:
    names = ("Dataset", "IterableDataset", "DatasetV2", "DataLoader")
    return isinstance(data, Iterator) or any(_is_a(data, name, "") for name in names)


def _of_loader(loader: Any, is_padded: bool) -> Split:
    batches, sampler = loader.batch_sampler, getattr(loader, "sampler", None)
    if _is_a(sampler, "BatchSampler", "torch") and batches is None:
        return Split(loader, has_batches=True, dropped=_dropped(sampler))
    if not type(loader).__iter__.__module__.startswith(_LOADING):
        return Split(loader, has_batches=batches is not None, dropped=_dropped(batches))
    split, collate = opened(loader.dataset, is_padded), loader.collate_fn
    if getattr(collate, "__name__", "").startswith(("default_collate", "default_convert")):
        collate = None
    if batches is None:
        single = (lambda items: collate(items[0])) if collate else None
        return replace(split, sampler=sampler, collate=single, has_batches=None)
    if type(batches).__name__ != "BatchSampler":
        split = replace(split, sampler=batches, dropped=_dropped(batches))
    elif type(batches.sampler).__name__ not in ("SequentialSampler", "SequenceSampler"):
        # The sampler inside also gives the examples that `drop_last` would lose.
        split = replace(split, sampler=batches.sampler)
    if collate is None:
        return replace(split, has_batches=False)
    # Alone in its batch, an example is not padded, and keeps its own length.
    size = 1 if is_padded else getattr(batches, "batch_size", None) or 1
    return replace(split, collate=collate, batch_size=size, has_batches=True)


def _dropped(batches: Any) -> int:
    return getattr(batches, "batch_size", 1) - 1 if getattr(batches, "drop_last", False) else 0


def _wraps_loader(data: Any) -> bool:
    """Recognise a loader's iterator, and a class that passes a loader's batches on."""
    inner = (e for e in getattr(data, "__dict__", {}).values() if _is_a(e, "DataLoader", *_LOADING))
    if _is_a(data, "_BaseDataLoaderIter", "torch"):
        return bool(data._auto_collation)
    return hasattr(data, "__len__") and any(len(each) == len(data) for each in inner)


def _has_columns(data: Any) -> bool:
    if isinstance(data, tuple):
        return 0 < len(data) < 4 and all(map(_is_array, data))
    return (isinstance(data, Mapping) and 0 not in data) or _is_a(data, "DataFrame", "pandas")


def _refuse_repeats(examples: Any) -> None:
    while examples is not None and not type(examples).__name__.startswith("Take"):
        if getattr(examples, "num_times", 1) is None:
            raise endless("it has `repeat(None)`")
        examples = getattr(examples, "ex_iterable", None)


def _is_a(value: Any, name: str, *packages: str) -> bool:
    kinds = type(value).__mro__
    return any(each.__name__ == name and each.__module__.startswith(packages) for each in kinds)


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))
