"""Read a `tf.data` pipeline, whose steps say whether it is batched and whether it ends."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from crosstrain.importers.datasets.endless import endless

_BATCHING = ("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "GroupByWindow")
_VALUES_A_FETCH, _MOST_A_FETCH = 1 << 18, 256


def unbatched(pipeline: Any, is_padded: bool) -> Any:
    """Take off a last step that batches, and with it the examples that it drops or pads."""
    if _repeats(pipeline):
        raise endless("it has `repeat()` with no count")
    last = pipeline
    while _kind(last) in ("Prefetch", "Options"):
        (last,) = last._inputs()
    is_plain = _kind(last) in ("Batch", "ParallelBatch")
    # Without `pad`, or with a shape of its own, its padding is part of the examples.
    pads_freely = _kind(last) == "PaddedBatch" and any(None in e[1:] for e in _shapes(last))
    if is_plain or (is_padded and pads_freely):
        return last._input_dataset
    tf = sys.modules["tensorflow"]
    specs = tf.nest.flatten(pipeline.element_spec)
    is_ragged = any(isinstance(each, tf.RaggedTensorSpec) for each in specs)
    return pipeline.unbatch() if is_ragged and has_batches(pipeline) else pipeline


def elements(pipeline: Any) -> Iterator[Any]:
    """Fetch elements of one shape many at a time, since each fetch costs more than a small one."""
    tf, count = sys.modules["tensorflow"], 0
    specs = tf.nest.flatten(pipeline.element_spec)
    if all(isinstance(e, tf.TensorSpec) and e.shape.is_fully_defined() for e in specs):
        size = max(1, _VALUES_A_FETCH // max(1, sum(each.shape.num_elements() for each in specs)))
        # After a failure, going on singly finds the element that fails.
        with suppress(tf.errors.OpError):
            for batch in pipeline.batch(min(size, _MOST_A_FETCH)).as_numpy_iterator():
                for row in range(len((parts := tf.nest.flatten(batch))[0])):
                    yield tf.nest.pack_sequence_as(batch, [each[row, ...] for each in parts])
                    count += 1
            return
    yield from pipeline.skip(count)


def has_batches(pipeline: Any) -> bool | None:
    """Give None where Python makes the elements, so that only their shapes can tell."""
    if (step := _batching(pipeline)) is None:
        return None if all(each[:1] == (None,) for each in _shapes(pipeline)) else False
    # A batch that is cut to another length was a window of a sequence.
    size = int(getattr(step, "_batch_size", 0))
    return all(each[:1] in ((None,), (size,)) for each in _shapes(pipeline))


def dropped(pipeline: Any) -> int:
    """Count the examples that a pass may leave out, for want of a whole batch."""
    if not getattr(step := _batching(pipeline), "_drop_remainder", False):
        return 0
    count, size = int(step._input_dataset.cardinality()), int(step._batch_size)
    return count % size if count >= 0 else size - 1


def is_bounded(pipeline: Any) -> bool:
    return any(_kind(step) == "Take" for step in _steps(pipeline))


def is_built_anew(pipeline: Any) -> bool:
    """Say whether each pass needs a new pipeline.

    Under a global seed, the random operations in `map` draw the same on every pass. A new pipeline
    also shuffles as the first did, but it starts any state in Python afresh.
    """
    graphs = [each.graph.as_graph_def() for each in _functions(pipeline)]
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for each in graph.library.function for node in each.node_def]
    has_state = any("PyFunc" in node.op for node in nodes)
    has_state |= any(_kind(step) == "Random" for step in _steps(pipeline))
    return not has_state or any("seed" in node.attr for node in nodes)


def carry_state(old: Any, new: Any) -> None:
    """Let the generators of Keras's layers, and the like, go on from where they were."""
    variables = ([v for each in _functions(e) for v in each.variables] for e in (old, new))
    for earlier, later in zip(*variables, strict=False):
        later.assign(earlier)


@contextmanager
def traced_seeds(draw: int) -> Iterator[None]:
    """Give the random operations in `map` this draw's seeds, and leave `shuffle` its own."""
    if not (module := sys.modules.get("tensorflow.python.framework.random_seed")):
        yield
        return
    own = module.get_seed

    def get_seed(op_seed: int | None) -> tuple[Any, Any]:
        first, second = own(op_seed)
        is_traced = isinstance(first, int) and not sys.modules["tensorflow"].executing_eagerly()
        return first + (draw << 32) if is_traced else first, second

    with patch.object(module, "get_seed", get_seed):
        yield


def _repeats(pipeline: Any) -> bool:
    if _kind(pipeline) in ("Take", "TakeWhile") or (count := int(pipeline.cardinality())) >= 0:
        return False
    if count == -1 or (_kind(pipeline) == "Repeat" and pipeline._count < 0):
        return True
    # A zip ends with its shortest part.
    found = [_repeats(each) for each in pipeline._inputs()]
    return all(found) if _kind(pipeline) == "Zip" else any(found)


def _batching(pipeline: Any) -> Any:
    """Find the last step that batches, unless a later one makes other elements of its batches."""
    undoing = ("Unbatch", "FlatMap", "Interleave", "ParallelInterleave")
    step = next((e for e in _steps(pipeline) if _kind(e) in (*_BATCHING, *undoing)), None)
    return step if _kind(step) in _BATCHING else None


def _shapes(pipeline: Any) -> list[tuple[int | None, ...]]:
    specs = sys.modules["tensorflow"].nest.flatten(pipeline.element_spec)
    return [(None,) if each.shape.rank is None else tuple(each.shape) for each in specs]


def _functions(pipeline: Any) -> list[Any]:
    return [each.function for step in _steps(pipeline) for each in step._functions()]


def _steps(pipeline: Any) -> Iterator[Any]:
    yield pipeline
    for each in pipeline._inputs():
        yield from _steps(each)


def _kind(step: Any) -> str:
    return type(step).__name__.strip("_").removesuffix("Dataset")
