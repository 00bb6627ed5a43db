"""Read a `tf.data` pipeline, whose steps say whether it is batched and whether it ends."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from crosstrain.importers.datasets.endless import endless

_BATCHING = ("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "GroupByWindow")
_PASSING = ("Prefetch", "Options")


@dataclass(frozen=True)
class Elements:
    pipeline: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipeline)


def unwrapped(pipeline: Any) -> tuple[Any, int | None]:
    """Take off a last step that batches. If batches remain, say how many examples they may drop."""
    if _repeats(pipeline):
        raise endless("it has `repeat()` with no count")
    last = pipeline
    while _kind(last) in _PASSING:
        (last,) = last._inputs()
    if _kind(last) in _BATCHING[:2]:
        return last._input_dataset, None
    return pipeline, _dropped(pipeline)


def is_bounded(pipeline: Any) -> bool:
    return any(_kind(step) == "Take" for step in _steps(pipeline)) or pipeline.cardinality() >= 0


def _repeats(pipeline: Any) -> bool:
    if _kind(pipeline) in ("Take", "TakeWhile") or (count := int(pipeline.cardinality())) >= 0:
        return False
    if count == -1 or (_kind(pipeline) == "Repeat" and pipeline._count < 0):
        return True
    # A zip ends with its shortest part.
    found = [_repeats(each) for each in pipeline._inputs()]
    return all(found) if _kind(pipeline) == "Zip" else any(found)


def _dropped(pipeline: Any) -> int | None:
    tf = sys.modules["tensorflow"]
    step = next((e for e in _steps(pipeline) if _kind(e) in (*_BATCHING, "Unbatch")), None)
    if step is None or _kind(step) == "Unbatch":
        return None
    size, shapes = (
        int(getattr(step, "_batch_size", 0)),
        [e.shape for e in tf.nest.flatten(pipeline.element_spec)],
    )
    # A batch that is cut to another length was a window of a sequence.
    if any(
        each.rank is not None and (not each.rank or each[0] not in (None, size)) for each in shapes
    ):
        return None
    if not getattr(step, "_drop_remainder", False):
        return 0
    count = int(step._input_dataset.cardinality())
    return count % size if count >= 0 else size - 1


def _steps(pipeline: Any) -> Iterator[Any]:
    yield pipeline
    for each in pipeline._inputs():
        yield from _steps(each)


def _kind(step: Any) -> str:
    return type(step).__name__.strip("_").removesuffix("Dataset")
