"""Paddle's operators that make constants, or only rearrange a tensor."""

import math
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, windows
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.operators import Handler
from crosstrain.importers.paddle.arguments import (
    are_constant,
    dtype_of,
    number,
    numbers,
    with_attributes,
)
from crosstrain.importers.tracer import Tracer


def reshaped(t: Tracer, x: Any, shape: Any) -> Any:
    return np.reshape(x, shape) if are_constant(x) else t.reshape(x, shape)


def _full(t: Tracer, op: Any, value: Any, shape: Any) -> Any:
    spread = np.broadcast_to if are_constant(value) else t.expand
    return t.cast(spread(reshaped(t, value, ()), shape), dtype_of(op))


def _reshape(t: Tracer, _: Any, x: Any, shape: Any) -> Any:
    # The program does not know a length that the model computed, so each is worked out here.
    return reshaped(t, x, [length or x.shape[axis] for axis, length in enumerate(numbers(shape))])


def _flatten(t: Tracer, op: Any, x: Any) -> Any:
    first, last = (op.attrs()[key] % max(x.ndim, 1) for key in ("start_axis", "stop_axis"))
    length = math.prod(x.shape[first : last + 1])
    return reshaped(t, x, (*x.shape[:first], length, *x.shape[last + 1 :]))


def _without(t: Tracer, x: Any, axes: Any) -> Any:
    gone = {axis % max(x.ndim, 1) for axis in axes}
    return reshaped(t, x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in gone])


def _unsqueeze(t: Tracer, _: Any, x: Any, axes: Any) -> Any:
    shape = list(x.shape)
    for axis in numbers(axes):
        shape.insert(axis % (len(shape) + 1), 1)
    return reshaped(t, x, shape)


def _expand(t: Tracer, _: Any, x: Any, shape: Any) -> Any:
    lengths = numbers(shape)
    lengths = [x.shape[a - len(lengths)] if n < 0 else n for a, n in enumerate(lengths)]
    return np.broadcast_to(x, lengths) if _counts_examples(t, x) else t.expand(x, lengths)


def _counts_examples(t: Tracer, x: Any) -> bool:
    """Indices such as `arange(batch)` stay constants, so that an indexing can recognise them."""
    is_index = are_constant(x) and t.dtype(x) == "int" and np.ptp(x) > 0
    return is_index and any(t.follows_batch(x, axis) for axis in range(x.ndim))


def _broadcast(t: Tracer, _: Any, xs: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    return tuple(np.broadcast_to(x, shape) if are_constant(x) else t.expand(x, shape) for x in xs)


def _meshgrid(t: Tracer, op: Any, xs: Any) -> tuple[Any, ...]:
    shapes = ([-1 if axis == n else 1 for axis in range(len(xs))] for n in range(len(xs)))
    return _broadcast(t, op, [reshaped(t, *each) for each in zip(xs, shapes, strict=True)])


def _tile(t: Tracer, _: Any, x: Any, counts: Any) -> Any:
    counts = [*[1] * x.ndim, *numbers(counts)][-max(x.ndim, len(counts)) :]
    return np.tile(x, counts) if _counts_examples(t, x) else windows.tile(t, x, counts)


def _repeat(t: Tracer, op: Any, x: Any, counts: Any = None) -> Any:
    counts = [op.attrs()["repeats"]] if counts is None else numbers(counts)
    axis = op.attrs()["axis"] % x.ndim
    if are_constant(x):
        return np.repeat(x, counts, axis)
    if len(counts) > 1:
        return t.take(x, np.arange(x.shape[axis]).repeat(counts), axis)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = t.expand(t.unsqueeze(x, axis + 1), (*before, *counts, *after))
    return t.reshape(spread, (*before[:-1], -1, *after))


def _cut(t: Tracer, x: Any, axis: int, part: slice) -> Any:
    return x[(*[slice(None)] * axis, part)] if are_constant(x) else t.slice(x, axis, part)


def _slice(t: Tracer, op: Any, x: Any, *bounds: Any) -> Any:
    for axis, *part in zip(op.attrs()["axes"], *map(numbers, bounds), strict=True):
        x = _cut(t, x, axis, slice(*part))
    return _without(t, x, op.attrs().get("decrease_axis", ()))


def _crop(t: Tracer, _: Any, x: Any, shape: Any, offsets: Any) -> Any:
    for axis, (length, start) in enumerate(zip(numbers(shape), numbers(offsets), strict=True)):
        x = _cut(t, x, axis, slice(start, None if length < 0 else start + length))
    return x


def _split(t: Tracer, op: Any, x: Symbol, *rest: Any) -> tuple[Symbol, ...]:
    whole = x.shape[axis := number(rest[-1])]
    count = op.attrs().get("num")
    lengths = [whole // count] * count if count else numbers(rest[0])
    return tuple(t.split(x, axis, (whole - sum(lengths) - 1 if n < 0 else n for n in lengths)))


def _stack(t: Tracer, op: Any, xs: Any) -> Any:
    axis, users = op.attrs()["axis"], op.result(0).all_used_ops()
    if are_constant(*xs):
        return np.stack(xs, axis)
    takers = ("pd_op.gather_nd", "pd_op.scatter_nd_add")
    are_indices = dtype_of(op) == "int" and len(xs) > 1 and axis in (-1, xs[0].ndim)
    if are_indices and all(
        e.name() in takers and e.result(0).dtype != op.result(0).dtype for e in users
    ):
        # Kept apart, an index that counts the examples does not tie them together.
        return tuple(xs)
    return t.stack(xs, axis)


def _triangle(is_lower: bool, t: Tracer, op: Any, x: Any) -> Any:
    lower = np.tri(x.shape[-2], x.shape[-1], op.attrs()["diagonal"] - (not is_lower), dtype=bool)
    where = np.where if are_constant(x) else t.where
    return t.cast(where(lower == is_lower, x, 0), dtype_of(op))


def _diagonal(t: Tracer, x: Symbol, offset: int, first: int = 0, second: int = 1) -> Symbol:
    if x.ndim == 2 and x.shape[0] == x.shape[1] and not offset:
        return functions.diagonal(t, x)
    rows, columns = np.nonzero(np.eye(x.shape[first], x.shape[second], offset))
    return t.move(indexing.read(t, x, {first % x.ndim: rows, second % x.ndim: columns}), 0, -1)


def _embedded(t: Tracer, x: Any, offset: int, first: int, second: int, fill: float = 0) -> Symbol:
    x = windows.pad(t, x, [*[(0, 0)] * (x.ndim - 1), (max(offset, 0), max(-offset, 0))])
    y = t.where(np.eye(x.shape[-1], k=offset, dtype=bool), t.unsqueeze(x, -2), fill)
    axes = [first % y.ndim, second % y.ndim]
    return t.transpose(
        y, np.argsort([*(a for a in range(y.ndim) if a not in axes), *axes]).tolist()
    )


def _diag(t: Tracer, x: Any, offset: int, fill: float) -> Symbol:
    return _embedded(t, x, offset, 0, 1, fill) if x.ndim == 1 else _diagonal(t, x, offset)


def _sequence_mask(t: Tracer, op: Any, lengths: Any, longest: Any) -> Any:
    if (length := number(longest)) < 0:
        length = max(numbers(lengths))
    return t.cast(t.unsqueeze(lengths, -1) > np.arange(length), dtype_of(op))


SHAPES: dict[str, Handler] = {
    "full": lambda t, op: _full(t, op, op.attrs()["value"], op.attrs()["shape"]),
    "full_int_array": lambda t, op: np.array(op.attrs()["value"], np.int64),
    "full_like": lambda t, op, x, value: _full(t, op, value, x.shape),
    "full_with_tensor": lambda t, op, value, shape: _full(t, op, value, numbers(shape)),
    "empty": lambda t, op, shape: _full(t, op, 0, numbers(shape)),
    "empty_like": lambda t, op, x: _full(t, op, 0, x.shape),
    "assign_value": lambda t, op, *_: np.reshape(op.attrs()["values"], op.result(0).shape),
    "arange": lambda t, op, *bounds: np.arange(*map(number, bounds)),
    "linspace": lambda t, op, start, stop, count: t.cast(
        np.linspace(number(start), number(stop), int(number(count))), dtype_of(op)
    ),
    "eye": lambda t, _, rows, columns: np.eye(int(number(rows)), int(number(columns))),
    **dict.fromkeys(("shape", "shape64"), lambda t, _, x: np.array(x.shape)),
    "numel": lambda t, _, x: np.array(np.prod(x.shape)),
    "tril_indices": lambda t, op: np.array(
        np.tril_indices(*(op.attrs()[e] for e in ("rows", "offset", "cols")))
    ),
    "triu_indices": lambda t, op: np.array(
        np.triu_indices(*(op.attrs()[e] for e in ("row", "offset", "col")))
    ),
    "sequence_mask": _sequence_mask,
    "one_hot": lambda t, _, x, depth: t.cast(functions.one_hot(t, x, number(depth)), "float"),
    "reshape": _reshape,
    "flatten": _flatten,
    "squeeze": lambda t, _, x, axes: _without(t, x, numbers(axes) or range(x.ndim)),
    "unsqueeze": _unsqueeze,
    "expand": _expand,
    "expand_as": lambda t, _, x, other: t.expand(x, other.shape),
    "broadcast_tensors": _broadcast,
    "meshgrid": _meshgrid,
    "tile": _tile,
    **dict.fromkeys(("repeat_interleave", "repeat_interleave_with_tensor_index"), _repeat),
    **dict.fromkeys(("slice", "strided_slice"), _slice),
    "crop": _crop,
    **dict.fromkeys(("split", "split_with_num"), _split),
    **dict.fromkeys(("unbind", "unstack"), lambda t, op, x: tuple(t.unbind(x, op.attrs()["axis"]))),
    "concat": lambda t, _, xs, axis: t.concat(xs, number(axis)),
    "stack": _stack,
    "transpose": with_attributes(Tracer.transpose, "perm"),
    "flip": with_attributes(windows.flip, "axis"),
    "roll": lambda t, op, x, shifts: windows.roll(t, x, numbers(shifts), op.attrs()["axis"]),
    "tril": partial(_triangle, True),
    "triu": partial(_triangle, False),
    "diag": with_attributes(_diag, "offset", "padding_value"),
    # Paddle gives this one no gradient.
    "diag_embed": with_attributes(
        lambda t, x, *how: _embedded(t, t.apply("stop_gradient", x), *how), "offset", "dim1", "dim2"
    ),
    "diagonal": with_attributes(_diagonal, "offset", "axis1", "axis2"),
    "trace": with_attributes(
        lambda t, *given: t.reduce("sum", _diagonal(t, *given), [-1], False),
        *("offset", "axis1", "axis2"),
    ),
}
