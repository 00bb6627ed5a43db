"""JAX's gathers, scatters and dynamic slices, as the graph's indexing.

An index that is outside is clamped, filled or dropped as its mode says. Plain `x[index]` promises
that there is none, and there the graph's own check of ids names it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, windows
from crosstrain.graph.operations import Shape
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.importers.flax.program import Op
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer

_NEUTRAL = {"add": 0, "multiply": 1, "max": -math.inf, "min": math.inf}


@dataclass(frozen=True)
class Columns:
    """The indices for several axes, not yet joined, so that `arange(batch)` stays a constant."""

    parts: list[Any]


def are_columns(op: Op) -> bool:
    is_last = op.params["dimension"] == len(op.outputs[0].shape) - 1
    return is_last and all(x.shape[-1] == 1 and x.dtype.kind in "iu" for x in op.inputs)


class _Windows:
    """A window of the operand for each start. What is picked has the starts' axes first."""

    def __init__(
        self, t: Tracer, shape: Shape, starts: dict[int, Any], sizes: Sequence[int], mode: str
    ) -> None:
        self._t, self.indices, self.checks = t, dict[int, Any](), list[Any]()
        self.is_bounded = mode != "PROMISE_IN_BOUNDS"
        self.cut = [n for n, size in enumerate(sizes) if 1 < size < shape[n]]
        rank = max((np.ndim(each) for each in starts.values()), default=0)
        for axis, (size, length) in enumerate(zip(sizes, shape, strict=True)):
            if size == length and (axis not in starts or size > 1):
                if axis in starts and mode == "FILL_OR_DROP":
                    self._bounded(starts[axis], 0, mode)
                continue
            start = self._bounded(starts.get(axis, np.zeros((1,) * rank, int)), length - size, mode)
            index = _shaped(t, start, (*start.shape, *[1] * len(self.cut)))
            if axis in self.cut:
                index = index + np.arange(size).reshape(-1, *[1] * self.cut[::-1].index(axis))
            self.indices[axis] = index
        self.rest = [axis for axis in range(len(shape)) if axis not in self.indices]
        self.sizes = [sizes[axis] for axis in (*self.cut, *self.rest)]

    def _bounded(self, start: Any, last: int, mode: str) -> Any:
        t, fills = self._t, mode == "FILL_OR_DROP"
        if not isinstance(start, Symbol):
            start = compact(np.asarray(start, np.int64))
            inside = np.clip(start, 0, last)
            self.checks += [start == inside] if fills and (start != inside).any() else []
            return inside
        if not self.is_bounded:
            return start
        inside = t.where(start < 0, 0, t.where(start > last, last, start))
        self.checks += [t.elementwise("equal", start, inside)] if fills else []
        return inside

    def masked(self, picked: Any, other: Any) -> Any:
        """Put `other` in place of the windows that start outside."""
        if not self.checks:
            return picked
        t = self._t
        inside = reduce(partial(functions.logical, t, "multiply"), self.checks)
        return t.where(_shaped(t, inside, (*inside.shape, *[1] * len(self.sizes))), picked, other)

    def read(self, x: Any) -> Any:
        t = self._t
        with t.tagging("inside", self.is_bounded):
            if len(self.indices) != 1 or t.follows_batch(x, axis := min(self.indices)):
                return indexing.read(t, x, self.indices) if self.indices else x
            index = self.indices[axis]
            taken = t.take(t.cast(x, "int") if t.dtype(x) == "bool" else x, index, axis)
        own = range(axis, axis + index.ndim)
        return t.transpose(taken, [*own, *(n for n in range(taken.ndim) if n not in own)])

    def write(self, x: Any, values: Any, join: Any) -> Symbol:
        t, indices = self._t, dict(self.indices)
        if not indices:
            raise Unsupported("it writes to the whole tensor")
        if self.checks and join == "set":
            # What is dropped goes to a spare row.
            axis = max(indices)
            length, inside = x.shape[t.own_axis(x, axis)], self.masked(1, 0)
            inside = t.reshape(inside, inside.shape[: indices[axis].ndim])
            indices[axis] = t.where(inside, indices[axis], length)
            x = windows.pad(t, t.cast(x, "float"), [(0, n == axis) for n in range(x.ndim)])
        elif self.checks:
            values = self.masked(values, _NEUTRAL[join])
        with t.tagging("inside", self.is_bounded):
            y = indexing.write(t, x, indices, values, join, all_learn=False)
        return t.slice(y, axis, slice(length)) if self.checks and join == "set" else y


def _shaped(t: Tracer, x: Any, shape: Sequence[int]) -> Any:
    return t.reshape(x, shape) if isinstance(x, Symbol) else np.reshape(x, shape)


def _starts(
    t: Tracer, index: Any, shape: Shape, axes: Sequence[int], mapped: dict[int, int]
) -> dict[int, Any]:
    """`mapped` has, for each axis that `vmap` added to the operand, the same axis of the index."""
    if isinstance(index, Columns):
        columns = [_shaped(t, each, shape) for each in index.parts]
    else:
        columns = (
            t.unbind(index, -1) if isinstance(index, Symbol) else list(np.moveaxis(index, -1, 0))
        )
    ranges = np.ix_(*map(np.arange, shape))
    return dict(zip(axes, columns, strict=True)) | {own: ranges[n] for own, n in mapped.items()}


def _order(found: _Windows, count: int, window_axes: Sequence[int], kept: Sequence[int]) -> Any:
    """Give the place in JAX's result of each axis that is picked. Some are not in it."""
    rank = count + len(window_axes)
    places = dict(zip(kept, window_axes, strict=True))
    starts = [axis for axis in range(rank) if axis not in window_axes]
    own = [places[axis] for axis in (*found.cut, *found.rest) if axis in places]
    return [*starts, *own, *(axis for axis in window_axes if axis not in own)]


def _gather(t: Tracer, op: Op, x: Any, index: Any) -> Symbol:
    how, shape, made = op.params["dimension_numbers"], op.inputs[1].shape[:-1], op.outputs[0]
    mapped = dict(zip(how.operand_batching_dims, how.start_indices_batching_dims, strict=True))
    starts = _starts(t, index, shape, how.start_index_map, mapped)
    found = _Windows(t, x.shape, starts, op.params["slice_sizes"], op.params["mode"].name)
    fill = op.params["fill_value"]
    picked = t.expand(found.masked(found.read(x), fill), (*shape, *found.sizes))
    kept = [n for n in range(x.ndim) if n not in (*how.collapsed_slice_dims, *mapped)]
    order = _order(found, len(shape), how.offset_dims, kept)
    picked = t.reshape(picked, [made.shape[axis] for axis in order])
    return t.transpose(picked, np.argsort(order).tolist())


def _scatter(join: str, t: Tracer, op: Op, x: Any, index: Any, values: Any) -> Symbol:
    how, shape = op.params["dimension_numbers"], op.inputs[1].shape[:-1]
    if op.name == "scatter" and op.params["update_jaxpr"]:
        raise Unsupported("it applies a function")
    mapped = dict(zip(how.operand_batching_dims, how.scatter_indices_batching_dims, strict=True))
    starts = _starts(t, index, shape, how.scatter_dims_to_operand_dims, mapped)
    kept = [n for n in range(x.ndim) if n not in (*how.inserted_window_dims, *mapped)]
    lengths = dict(zip(kept, (values.shape[n] for n in how.update_window_dims), strict=True))
    sizes = [lengths.get(axis, 1) for axis in range(x.ndim)]
    # XLA drops what is outside, whatever was promised.
    mode = "CLIP" if op.params["mode"].name == "CLIP" else "FILL_OR_DROP"
    found = _Windows(t, x.shape, starts, sizes, mode)
    # An index that is the same for several windows still writes each of them.
    for axis, own in found.indices.items():
        if np.broadcast_shapes(*map(np.shape, found.indices.values()))[: len(shape)] != shape:
            wanted = (*shape, *own.shape[len(shape) :])
            found.indices[axis] = t.expand(own if isinstance(own, Symbol) else t.lift(own), wanted)
    order = _order(found, len(shape), how.update_window_dims, kept)
    values = t.reshape(t.transpose(values, order), (*shape, *found.sizes))
    return found.write(x, -values if op.name == "scatter-sub" else values, join)


def _dynamic_slice(t: Tracer, op: Op, x: Any, *starts: Any) -> Any:
    for axis, (start, size) in enumerate(zip(starts, op.outputs[0].shape, strict=True)):
        last = x.shape[axis] - size
        if not isinstance(start, Symbol):
            x = t.slice(x, axis, slice(first := int(np.clip(start, 0, last)), first + size))
        elif last:
            inside = t.where(start < 0, 0, t.where(start > last, last, start))
            with t.tagging("inside"):
                x = t.take(x, inside + np.arange(size), axis)
    return x


def _dynamic_update(t: Tracer, op: Op, x: Any, values: Any, *starts: Any) -> Any:
    found = _Windows(t, x.shape, dict(enumerate(starts)), values.shape, "CLIP")
    if not found.indices:
        return values
    order = [*found.cut, *found.rest]
    order += [axis for axis in range(x.ndim) if axis not in order]
    return found.write(x, t.reshape(t.transpose(values, order), found.sizes), "set")


PRIMITIVES: dict[str, Handler] = {
    "gather": _gather,
    "scatter": partial(_scatter, "set"),
    "scatter-add": partial(_scatter, "add"),
    "scatter-sub": partial(_scatter, "add"),
    "scatter-mul": partial(_scatter, "multiply"),
    "scatter-max": partial(_scatter, "max"),
    "scatter-min": partial(_scatter, "min"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
}
