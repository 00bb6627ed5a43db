"""TensorFlow's slices, gathers, scatters, sorts and running sums, as the graph's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, ordering, windows
from crosstrain.graph.indexing import Join
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer

_LARGEST = float(np.finfo(np.float32).max)


def _strided_slice(t: Tracer, op: Any, x: Symbol, *bounds: Any) -> Symbol:
    if any(isinstance(each, Symbol) for each in bounds):
        raise Unsupported("its bounds depend on the data; use `ops.slice` or `ops.take`")

    def has(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    places = [place for place in range(len(bounds[0])) if not has("new_axis", place)]
    axis = 0
    for place in places:
        start, stop, step = (int(each[place]) for each in bounds)
        if has("ellipsis", place):
            axis += x.ndim - len(places)
        elif has("shrink_axis", place):
            x = t.slice(x, axis, slice(start, start + 1 or None))
        else:
            ends = None if has("begin", place) else start, None if has("end", place) else stop
            x = t.slice(x, axis, slice(*ends, step))
        axis += 1
    return t.reshape(x, op.outputs[0].shape)


def _slice(t: Tracer, op: Any, x: Symbol, starts: Any, _: Any) -> Symbol:
    for axis, length in enumerate(op.outputs[0].shape):
        if not isinstance(starts, Symbol):
            x = t.slice(x, axis, slice(starts[axis], starts[axis] + length))
        elif length < x.shape[axis]:
            x = t.take(x, t.select(starts, 0, axis) + np.arange(length), axis)
    return x


def _slice_update(t: Tracer, _: Any, x: Any, values: Any, starts: Any) -> Symbol:
    """As in XLA, a block that would reach outside is moved in."""
    axes = [a for a in range(x.ndim) if values.shape[a] < x.shape[a] or t.follows_batch(x, a)]
    indices, ranges = dict[int, Any](), np.ix_(*(np.arange(values.shape[axis]) for axis in axes))
    for axis, offsets in zip(axes, ranges, strict=True):
        last = x.shape[axis] - values.shape[axis]
        if not last:
            indices[axis] = offsets
        elif isinstance(starts, Symbol):
            indices[axis] = functions.clip(t, t.select(starts, 0, axis), 0, last, 1.0) + offsets
        else:
            indices[axis] = np.clip(starts[axis], 0, last) + offsets
    rows = t.transpose(values, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    return indexing.write(t, x, indices, rows) if axes else rows


def _gather(t: Tracer, op: Any, x: Any, index: Any, axis: Any = None) -> Symbol:
    count = op.get_attr("batch_dims")
    count += index.ndim if count < 0 else 0
    axis = count if axis is None else int(axis) % x.ndim
    if not (count or t.follows_batch(x, axis)):
        return t.take(x, index, axis)
    if count == x.ndim - 1:
        picked = indexing.take_along(t, x, t.reshape(index, (*x.shape[:-1], -1)), -1)
        return t.reshape(picked, op.outputs[0].shape)
    counting = np.ix_(*map(np.arange, (*x.shape[:count], *[1] * (index.ndim - count))))
    y = indexing.read(t, x, dict(enumerate(counting[:count])) | {axis: index})
    # The axes between the batch's and the indexed one come before those of the indices.
    for between in range(axis - count):
        y = t.move(y, index.ndim + between, count + between)
    return y


def _columns(t: Tracer, index: Any) -> dict[int, Any]:
    if not isinstance(index, Symbol):
        return dict(enumerate(np.moveaxis(index, -1, 0)))
    return dict(enumerate(t.unbind(index, -1)))


def _gather_nd(t: Tracer, op: Any, x: Any, index: Any) -> Symbol:
    return indexing.read(t, x, _columns(t, index))


def _scatter(join: Join, t: Tracer, op: Any, x: Any, index: Any, values: Any) -> Symbol:
    return indexing.write(t, x, _columns(t, index), values, join)


def _scatter_nd(t: Tracer, op: Any, index: Any, values: Any, shape: Any) -> Symbol:
    zeros = np.broadcast_to(op.outputs[0].dtype.as_numpy_dtype(0), shape)
    return indexing.write(t, zeros, _columns(t, index), values, "add")


def _segments(join: Join, empty: float, t: Tracer, op: Any, x: Any, ids: Any, count: Any) -> Symbol:
    """A row with a negative id is left out."""
    if isinstance(count, Symbol):
        raise Unsupported("the number of segments depends on the data; give `num_segments`")
    is_left_out = t.reshape(ids < 0, (*ids.shape, *[1] * (x.ndim - ids.ndim)))
    start = np.broadcast_to(float(empty), (int(count), *x.shape[ids.ndim :]))
    rows = t.where(is_left_out, float(empty), x)
    made = indexing.write(t, start, {0: ids * (ids >= 0)}, rows, join)
    return t.cast(made, t.dtype(x))


def _running(scan: Handler, first: float, t: Tracer, op: Any, x: Symbol, axis: Any) -> Symbol:
    axes: Sequence[int] = [int(axis) % x.ndim]
    x = windows.flip(t, x, axes) if op.get_attr("reverse") else x
    y = scan(t, x, axes[0])
    y = ordering.shifted(t, y, axes[0], 1, first) if op.get_attr("exclusive") else y
    return windows.flip(t, y, axes) if op.get_attr("reverse") else y


def _reverse_sequence(t: Tracer, op: Any, x: Symbol, lengths: Any) -> Symbol:
    if (op.get_attr("batch_dim"), op.get_attr("seq_dim")) != (0, 1):
        raise Unsupported("its first axes are not the batch and the steps")
    steps, ends = np.arange(x.shape[1]), t.unsqueeze(lengths, 1)
    places = t.where(ends > steps, ends - 1 - steps, steps)
    return indexing.read(t, x, {0: np.arange(x.shape[0])[:, None], 1: places})


OPERATIONS: dict[str, Handler] = {
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "XlaDynamicUpdateSlice": _slice_update,
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(("GatherNd", "ResourceGatherNd"), _gather_nd),
    "ScatterNd": _scatter_nd,
    "TensorScatterUpdate": partial(_scatter, "set"),
    "TensorScatterAdd": partial(_scatter, "add"),
    "TensorScatterSub": lambda t, op, x, index, values: _scatter("add", t, op, x, index, -values),
    "TensorScatterMax": partial(_scatter, "max"),
    "TensorScatterMin": partial(_scatter, "min"),
    "UnsortedSegmentSum": partial(_segments, "add", 0),
    "UnsortedSegmentProd": partial(_segments, "multiply", 1),
    "UnsortedSegmentMax": partial(_segments, "max", -_LARGEST),
    "UnsortedSegmentMin": partial(_segments, "min", _LARGEST),
    "Cumsum": partial(_running, ordering.cumsum, 0),
    "Cumprod": partial(_running, ordering.cumprod, 1),
    "CumulativeLogsumexp": partial(_running, ordering.logcumsumexp, -_LARGEST),
    "TopKV2": lambda t, _, x, count: ordering.top_k(t, x, int(count), -1, True),
    "ReverseSequence": _reverse_sequence,
}
