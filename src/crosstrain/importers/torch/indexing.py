"""PyTorch's operators that read or write at indices, sort, or run along an axis."""

import math
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, ordering
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.importers.operators import Handler, from_inputs, registering
from crosstrain.importers.torch import memory
from crosstrain.importers.tracer import Tracer

_JOINS: dict[str | None, indexing.Join] = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "multiply"),
    "amax": "max",
    "amin": "min",
    None: "set",
}
_NEUTRAL = {"add": 0.0, "multiply": 1.0, "max": -math.inf, "min": math.inf}
OPERATORS: dict[str, Handler] = {
    "slice_scatter": from_inputs(memory.into_slice),
    "select_scatter": from_inputs(memory.into_row),
    "diagonal_scatter": lambda t, _, *given: memory.put_back(t, "diagonal", *given),
    "cumsum": lambda t, _, x, axis, __: ordering.cumsum(t, x, axis),
    "cumprod": lambda t, _, x, axis, __: ordering.cumprod(t, x, axis),
    "logcumsumexp": from_inputs(ordering.logcumsumexp),
    "cummax": from_inputs(ordering.cummax),
    "topk": lambda t, _, x, *options: ordering.top_k(t, x, *options[:3]),
    "sort": lambda t, _, x, *options: ordering.top_k(t, x, None, *options[-2:]),
    "argsort": lambda t, _, x, *options: ordering.top_k(t, x, None, *options[-2:])[1],
}
_for = registering(OPERATORS)


@_for("cummin")
def _running_least(t: Tracer, _: Any, x: Symbol, axis: int) -> list[Symbol]:
    values, indices = ordering.cummax(t, -x, axis)
    return [-values, indices]


@_for("kthvalue")
def _ranked(t: Tracer, made: Any, x: Symbol, rank: int, axis: int, _: bool) -> list[Symbol]:
    t.own_axis(x, axis)
    both = ordering.top_k(t, x, rank, axis, False)
    return [t.reshape(t.select(each, axis, -1), made[0].shape) for each in both]


@_for("median.dim")
def _median(t: Tracer, made: Any, x: Symbol, axis: int, keep: bool) -> list[Symbol]:
    return _ranked(t, made, x, (x.shape[axis] + 1) // 2, axis, keep)


@_for("searchsorted")
def _rank_among(t: Tracer, _: Any, edges: Any, x: Any, __: bool, right: bool, *how: Any) -> Symbol:
    edges = t.unsqueeze(edges, -2) if edges.ndim > 1 else t.lift(edges)
    x = t.unsqueeze(t.lift(x), -1)
    is_past = edges <= x if right or how[0] == "right" else edges < x
    return t.cast(t.reduce("sum", is_past, [-1], False), "int")


OPERATORS["bucketize"] = lambda t, made, x, edges, *how: _rank_among(t, made, edges, x, *how, None)


@_for("index_select")
def _rows(t: Tracer, made: Any, x: Any, axis: int, index: Any, from_end: bool = False) -> Symbol:
    axis %= x.ndim
    if not t.follows_batch(x, axis):
        return t.reshape(t.take(x, index, axis, from_end), made.shape)
    picked = indexing.read(t, x, {axis: index}, from_end)
    return t.reshape(_moved_on(t, picked, np.ndim(index), axis), made.shape)


@_for("select")
def _row(t: Tracer, made: Any, x: Symbol, axis: int, index: Any) -> Symbol:
    if isinstance(index, Symbol) or t.follows_batch(x, axis):
        return _rows(
            t, made, x, axis, index if isinstance(index, Symbol) else np.array(index), True
        )
    return t.select(x, axis, index)


@_for("index", "unsafe_index")
def _index(t: Tracer, made: Any, x: Any, given: list[Any]) -> Symbol:
    indices, place = _by_axis(t, given)
    if len(indices) == 1:
        return _rows(t, made, x, *next(iter(indices.items())), True)
    is_by_example = list(indices) == [0, 1] and _is_each_example(t, x, indices[0])
    if is_by_example and (picked := _within_each_example(t, x, indices[1])):
        return picked
    picked = indexing.read(t, x, indices, from_end=True)
    return _moved_on(t, picked, picked.ndim - x.ndim + len(indices), place)


def _by_axis(t: Tracer, given: list[Any]) -> tuple[dict[int, Any], int]:
    """Give the indices by their axes, and the place in the result of what they pick."""
    listed: list[Any] = []
    for index in given:
        is_mask = index is not None and t.dtype(index) == "bool"
        if is_mask and isinstance(index, Symbol):
            raise Unsupported("its length depends on the data; use `torch.where` with the mask")
        listed += np.nonzero(index) if is_mask else [index]
    indices = {axis: index for axis, index in enumerate(listed) if index is not None}
    are_neighbours = max(indices) - min(indices) == len(indices) - 1
    return indices, min(indices) if are_neighbours else 0


def _moved_on(t: Tracer, x: Symbol, count: int, place: int) -> Symbol:
    """Put the first `count` axes after the next `place`."""
    end = count + place
    return t.transpose(x, (*range(count, end), *range(count), *range(end, x.ndim)))


def _is_each_example(t: Tracer, x: Any, index: Any) -> bool:
    if isinstance(index, Symbol) or not x.shape[0] == len(np.atleast_1d(index)) == t.batch:
        return False
    return np.array_equal(compact(index).ravel(), np.arange(t.batch))


def _within_each_example(t: Tracer, x: Any, index: Any) -> Symbol | None:
    """Compute `x[arange(batch), index]` with no gather, as masks are spread and tokens picked."""
    if isinstance(index, Symbol) and index.shape == (t.batch,) and not t.follows_batch(x, 1):
        places = t.cast(t.tagged("from_end", index % x.shape[1]), "int")
        chosen = t.apply("one_hot", places, depth=x.shape[1]) > 0
        chosen = t.reshape(chosen, (*chosen.shape, *[1] * (x.ndim - 2)))
        return t.cast(t.reduce("sum", t.where(chosen, x, 0.0), [1], False), t.dtype(x))
    if isinstance(index, Symbol) or index.ndim < 2 or len(compact(index)) > 1:
        return None
    return t.cast(t.take(t.cast(x, "float"), index[0], 1), t.dtype(x))


@_for("index_put", "unsafe_index_put", "index_put_impl")
def _write(
    t: Tracer, _: Any, x: Any, given: list[Any], values: Any, adds: bool, *__: Any
) -> Symbol:
    *skipped, mask = given
    is_mask = t.dtype(mask) == "bool" and all(each is None for each in skipped)
    rest = x.ndim - len(skipped) - mask.ndim
    if is_mask and not skipped and math.prod(values.shape[: max(0, values.ndim - rest)]) == 1:
        values = t.reshape(values, values.shape[max(0, values.ndim - rest) :])
    elif not (is_mask and math.prod(values.shape) == 1):
        indices, place = _by_axis(t, given)
        picked = np.broadcast_shapes(*map(np.shape, indices.values()))
        others = [n for axis, n in enumerate(x.shape) if axis not in indices]
        spread = t.expand(t.lift(values), (*others[:place], *picked, *others[place:]))
        values = _moved_on(t, spread, place, len(picked))
        return indexing.write(t, x, indices, values, "add" if adds else "set", from_end=True)
    chosen = t.where(t.reshape(mask, (*mask.shape, *[1] * rest)), x + values if adds else values, x)
    return t.cast(chosen, t.dtype(x))


@_for("gather")
def _gather(t: Tracer, _: Any, x: Any, axis: int, index: Any, __: bool) -> Symbol:
    return indexing.read(t, x, indexing.along(index, axis))


@_for("scatter", "scatter_add.default", "scatter_reduce")
def _scatter(t: Tracer, _: Any, x: Any, axis: int, index: Any, values: Any, *how: Any) -> Symbol:
    for other, length in enumerate(index.shape if np.ndim(values) else ()):
        values = t.slice(t.lift(values), other, slice(length))
    return _joined(t, x, indexing.along(index, axis), values, *how)


OPERATORS["scatter_add.default"] = lambda *given: _scatter(*given, "add")


@_for("index_reduce")
def _reduce_rows(t: Tracer, _: Any, x: Any, axis: int, index: Any, rows: Any, *how: Any) -> Symbol:
    return _joined(t, x, {axis % x.ndim: t.reshape(index, (-1,))}, t.move(rows, axis, 0), *how)


def _joined(
    t: Tracer, x: Any, indices: Any, values: Any, how: str | None = None, with_self: bool = True
) -> Symbol:
    join = _JOINS[how]
    if with_self and how != "mean":
        return indexing.write(t, x, indices, values, join)
    hits = indexing.write(t, np.zeros(x.shape), indices, 1.0, "add")
    start = x if with_self else t.where(hits > 0, _NEUTRAL[join], x)
    y = indexing.write(t, start, indices, values, join)
    return y / t.where(hits > 0, hits + float(with_self), 1.0) if how == "mean" else y


@_for("embedding")
def _embedding(t: Tracer, _: Any, table: Any, index: Any, *options: Any) -> Symbol:
    padding, by_frequency, _sparse = options
    if by_frequency:
        raise Unsupported("it scales its gradient by frequency")
    rows = t.take(table, index, 0)
    if padding < 0:
        return rows
    is_padding = t.unsqueeze(t.elementwise("equal", index, padding), -1)
    return t.where(is_padding, t.apply("stop_gradient", rows), rows)


@_for("embedding_bag")
def _bags(t: Tracer, made: Any, table: Any, index: Any, starts: Any, *options: Any) -> list[Any]:
    by_frequency, mode, _sparse, weights, _, *padding = options
    count = made[0].shape[0]
    if isinstance(starts, Symbol) or np.ptp(np.diff([*starts[:count], index.shape[0]])):
        raise Unsupported("its bags are of different lengths; give it padded rows")
    if by_frequency:
        raise Unsupported("it scales its gradient by frequency")
    index = t.reshape(index, (count, -1))
    skipped = -1 if padding in ([], [None]) else padding[0]
    counts = t.unsqueeze(functions.not_equal(t, index, skipped), -1)
    rows, size = t.take(table, index, 0), t.reduce("sum", counts, [1], False)
    rows = rows if weights is None else rows * t.reshape(weights, counts.shape)
    if mode == 2:
        first = t.unsqueeze(functions.argmax(t, t.where(counts, rows, -math.inf), 1), 1)
        bags = t.select(indexing.take_along(t, rows * counts, first, 1), 1, 0)
    else:
        bags = t.reduce("sum", rows * counts, [1], False)
    return [bags / t.where(size > 0, size, 1.0) if mode == 1 else bags, None, None, None]
