"""Paddle's gathers, scatters, assignments and graph messages."""

import math
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing
from crosstrain.graph.indexing import Indices, Join
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.paddle.arguments import are_constant, dtype_of, number, numbers
from crosstrain.importers.paddle.shape_ops import reshaped
from crosstrain.importers.tracer import Tracer

_BY_THE_DATA = "its result's shape depends on the data; use `paddle.where` or multiply by a mask"


def _embedding(t: Tracer, op: Any, index: Any, table: Any) -> Symbol:
    """Paddle gives zeros for the padding's id, whatever its row holds."""
    rows, padding = t.take(table, index, 0), op.attrs()["padding_idx"]
    return rows if padding < 0 else rows * t.unsqueeze(functions.not_equal(t, index, padding), -1)


def _take(t: Tracer, x: Any, index: Any, axis: int, from_end: bool = False) -> Symbol:
    if not t.follows_batch(x, axis):
        return t.take(x, index, axis, from_end)
    axis, count = axis % x.ndim, index.ndim
    order = [*range(count, count + axis), *range(count), *range(count + axis, count + x.ndim - 1)]
    return t.transpose(indexing.read(t, x, {axis: index}, from_end), order)


def _gather(t: Tracer, _: Any, x: Any, index: Any, axis: Any) -> Symbol:
    flat = index.shape[:1]
    index = reshaped(t, index, flat) if t.follows_batch(x, number(axis)) else t.reshape(index, flat)
    return _take(t, x, index, number(axis))


def _columns(t: Tracer, index: Any) -> Indices:
    if not isinstance(index, tuple):
        index = np.moveaxis(index, -1, 0) if are_constant(index) else t.unbind(index, -1)
    return dict(enumerate(index))


def _gather_nd(t: Tracer, _: Any, x: Any, index: Any) -> Symbol:
    if isinstance(index, tuple) or index.shape[-1] > 1 or t.follows_batch(x, 0):
        return indexing.read(t, x, _columns(t, index), from_end=True)
    return t.take(x, _columns(t, index)[0], 0, from_end=True)


def _scatter(t: Tracer, op: Any, x: Any, index: Any, rows: Any) -> Symbol:
    places = {0: reshaped(t, index, index.shape[:1])}
    rows = t.slice(rows, 0, slice(index.shape[0])) if index.ndim else rows
    if op.attrs()["overwrite"]:
        return indexing.write(t, x, places, rows, from_end=True)
    cleared = indexing.write(t, x, places, 0, from_end=True)
    return indexing.write(t, cleared, places, rows, "add", from_end=True)


def _put_along(t: Tracer, op: Any, x: Any, index: Any, values: Any) -> Symbol:
    options = op.attrs()
    places, how = indexing.along(index, options["axis"]), options["reduce"]
    for axis, length in enumerate(index.shape):
        values = t.slice(values, axis, slice(length))
    joins: dict[str, tuple[Join, float]] = {
        **dict.fromkeys(("add", "mean"), ("add", 0)),
        **dict.fromkeys(("mul", "multiply"), ("multiply", 1)),
        "amax": ("max", -math.inf),
        "amin": ("min", math.inf),
    }
    if how == "assign":
        return indexing.write(t, x, places, values, from_end=True, all_learn=False)
    join, neutral = joins[how]
    x = x if options["include_self"] else indexing.write(t, x, places, neutral, from_end=True)
    y = indexing.write(t, x, places, values, join, from_end=True)
    if how != "mean":
        return y
    hits = indexing.write(t, np.broadcast_to(0.0, x.shape), places, 1.0, "add", from_end=True)
    return y / t.where(hits > 0, hits + options["include_self"], 1.0)


def _index_add(t: Tracer, op: Any, x: Any, index: Any, values: Any) -> Symbol:
    axis = op.attrs()["axis"] % x.ndim
    return indexing.write(t, x, {axis: index}, t.move(values, axis, 0), "add", from_end=True)


def _index_put(t: Tracer, op: Any, x: Any, indices: Any, values: Any) -> Symbol:
    adds = op.attrs()["accumulate"]
    if "bool" not in map(t.dtype, indices):
        join: Join = "add" if adds else "set"
        return indexing.write(t, x, dict(enumerate(indices)), values, join, from_end=True)
    mask = indices[0]
    if len(indices) > 1 or math.prod(values.shape[: max(0, values.ndim - x.ndim + mask.ndim)]) > 1:
        raise Unsupported("it sets the places of a mask to different values; use `paddle.where`")
    mask = reshaped(t, mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))
    return t.cast(t.where(mask, x + values if adds else values, x), dtype_of(op))


def _set_slice(t: Tracer, op: Any, x: Any, *given: Any) -> Any:
    options, bounds = op.attrs(), map(numbers, given[-3:])
    values = given[0] if len(given) > 3 else np.reshape(options["values"], options["shape"])
    parts = {a: slice(*part) for a, *part in zip(options["axes"], *bounds, strict=True)}
    shape = [len(range(n)[parts.get(axis, slice(None))]) for axis, n in enumerate(x.shape)]
    kept = [n for axis, n in enumerate(shape) if axis not in options["decrease_axes"]]
    for axis in options["none_axes"]:
        kept.insert(axis - sum(each < axis for each in options["decrease_axes"]), 1)
    values = reshaped(t, t.cast(values, dtype_of(op)), values.shape[-len(kept) :] if kept else ())
    if are_constant(x, values):
        y = np.array(t.cast(x, dtype_of(op)))
        place = tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))
        y[place] = np.broadcast_to(values, kept).reshape(shape)
        return y
    cuts = [
        (axis, part)
        for axis, part in parts.items()
        if range(x.shape[axis])[part] != range(x.shape[axis])
    ]
    return t.cast(
        _placed(t, x, cuts, t.reshape(t.expand(t.lift(values), kept), shape)), dtype_of(op)
    )


def _placed(t: Tracer, x: Any, cuts: list[tuple[int, slice]], values: Symbol) -> Any:
    if not cuts:
        return values
    (axis, part), *others = cuts
    if not (places := range(x.shape[axis])[part]):
        return x
    inner = _placed(t, t.slice(x, axis, part), others, values)
    if places.step == 1:
        before, after = (t.slice(x, axis, e) for e in (slice(places[0]), slice(places.stop, None)))
        return t.concat([before, inner, after], axis)
    return indexing.write(t, x, {axis: np.array(places)}, t.move(inner, axis, 0))


def _message(t: Tracer, op: Any, a: Symbol, b: Symbol) -> Symbol:
    rank = max(a.ndim, b.ndim)
    a, b = (t.reshape(e, (e.shape[0], *[1] * (rank - e.ndim), *e.shape[1:])) for e in (a, b))
    return a + b if op.attrs()["message_op"] == "ADD" else a * b


def _send(t: Tracer, op: Any, x: Any, *given: Any) -> Symbol:
    *edges, sources, targets, count = given
    rows = _take(t, x, sources, 0)
    rows = _message(t, op, rows, *edges) if edges else rows
    return _pooled(t, rows, targets, max(number(count), 0) or x.shape[0], op.attrs()["reduce_op"])


def _segments(t: Tracer, op: Any, x: Symbol, ids: Any) -> Symbol:
    if not are_constant(ids):
        raise Unsupported(
            "the number of its segments depends on the data; use `scatter_nd_add`, or "
            "`send_u_recv` with an `out_size`"
        )
    count, how = int(ids.max()) + 1, op.attrs()["pooltype"]
    if count == t.batch and (ids.reshape(count, -1) == np.arange(count)[:, None]).all():
        # Each example is one segment.
        rows = t.move(t.reshape(x, (count, -1, *x.shape[1:])), 1, 0)
        return t.select(_pooled(t, rows, np.zeros(rows.shape[0], int), 1, how), 0, 0)
    return _pooled(t, x, ids, count, how)


def _pooled(t: Tracer, rows: Symbol, ids: Any, count: int, how: str) -> Symbol:
    """A segment without rows gives zeros. Each of equal extremes gets the whole gradient."""

    def joined(values: Any, join: Join = "add", start: float = 0.0) -> Symbol:
        table = np.broadcast_to(start, (count, *values.shape[1:]))
        return indexing.write(t, table, {0: ids}, values, join)

    if how == "SUM":
        return joined(rows)
    hits = joined(np.ones((rows.shape[0], *[1] * (rows.ndim - 1))))
    if how == "MEAN":
        return joined(rows) / t.where(hits > 0, hits, 1.0)
    fixed = t.apply("stop_gradient", rows)
    best = joined(fixed, "max", -math.inf) if how == "MAX" else joined(fixed, "min", math.inf)
    # The mean of equal values, which `write` takes, may be rounded.
    gaps = t.apply("abs", fixed - _take(t, best, ids, 0))
    wins = gaps <= _take(t, joined(gaps, "min", math.inf), ids, 0) * 1.5
    return t.where(hits > 0, best, 0.0) + joined(t.where(wins, rows - fixed, 0.0))


def _selection(t: Tracer, op: Any, *_: Any) -> None:
    raise Unsupported(_BY_THE_DATA)


def _masked_select(t: Tracer, op: Any, x: Any, mask: Any) -> Symbol:
    """Where only a sum or a mean reads the selection, all values stand in for it, reweighted."""
    readers = {each.name() for each in op.result(0).all_used_ops()}
    if readers not in ({"pd_op.sum"}, {"pd_op.mean"}):
        raise Unsupported(_BY_THE_DATA)
    y = t.where(mask, x, 0)
    if readers == {"pd_op.mean"}:
        y = y / t.reduce("mean", t.expand(t.lift(mask), y.shape), range(y.ndim), False)
    return t.reshape(y, (-1,))


INDEXING: dict[str, Handler] = {
    "embedding": _embedding,
    "gather": _gather,
    "gather_nd": _gather_nd,
    "index_select": lambda t, op, x, index: _take(t, x, index, op.attrs()["axis"], from_end=True),
    "index_sample": lambda t, _, x, index: indexing.take_along(t, x, index, 1),
    "take_along_axis": lambda t, op, x, index: indexing.take_along(
        t, x, index, op.attrs()["axis"], from_end=True
    ),
    "scatter": _scatter,
    "scatter_nd_add": lambda t, _, x, index, rows: indexing.write(
        t, x, _columns(t, index), rows, "add", from_end=True
    ),
    "put_along_axis": _put_along,
    "index_add": _index_add,
    "index_put": _index_put,
    **dict.fromkeys(("set_value", "set_value_with_tensor"), _set_slice),
    "masked_fill": lambda t, _, x, mask, value: t.where(mask, value, x),
    "masked_select": _masked_select,
    **dict.fromkeys(("nonzero", "unique", "unique_consecutive"), _selection),
    **dict.fromkeys(("send_u_recv", "send_ue_recv"), _send),
    "send_uv": lambda t, op, x, y, sources, targets: _message(
        t, op, _take(t, x, sources, 0), _take(t, y, targets, 0)
    ),
    "segment_pool": _segments,
}
