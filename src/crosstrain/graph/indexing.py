"""Read and write at indices, as NumPy's advanced indexing does.

`indices` maps axes to arrays or values that broadcast together. What they pick has that shape, and
then the other axes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from crosstrain.graph import functions, windows
from crosstrain.graph.operations import DType
from crosstrain.graph.symbols import Symbol, Unsupported, Writer, compact, idiom

LOOPS_OVER_EXAMPLES = "it loops over the examples of a batch, or picks one"
_FEW = 8
Indices = Mapping[int, Any]
Join = Literal["set", "add", "multiply", "max", "min"]


class _Places:
    """Turns any indexing into the primitives' form: B tables of N rows, and M indices for each.

    An index that just counts along its axis, as `arange(batch)` does, makes that axis one of the B.
    """

    def __init__(self, t: Writer, shape: Sequence[int], indices: Indices, from_end: bool) -> None:
        self._t, self._shape = t, tuple(shape)
        self.picked = np.broadcast_shapes(*(np.shape(each) for each in indices.values()))
        tables: dict[int, int] = {}
        for axis, index in indices.items():
            if (place := self._counting(index, shape[axis])) is not None:
                tables.setdefault(place, axis)
        rows = [axis for axis in indices if axis not in tables.values()]
        rows.sort(key=lambda axis: shape[axis] % t.batch > 0)
        self.rest = [axis for axis in range(len(shape)) if axis not in indices]
        self._order = [*tables.values(), *rows, *self.rest]
        self._picked_order = [*tables, *(n for n in range(len(self.picked)) if n not in tables)]
        parts = (tables.values(), rows, self.rest)
        self._table = [math.prod(shape[axis] for axis in part) for part in parts]
        self.crosses = self._table[1] % t.batch == 0
        flat = self._flat([(indices[axis], shape[axis]) for axis in rows], from_end)
        count = math.prod(self.picked) // self._table[0]
        self.is_distinct = count == 1
        if isinstance(flat, Symbol):
            flat = t.transpose(t.expand(flat, self.picked), self._picked_order)
            self.index = t.reshape(flat, (self._table[0], count))
        else:
            flat = np.broadcast_to(flat, self.picked).transpose(self._picked_order)
            self.index = t.lift(flat := flat.reshape(self._table[0], count))
            self.is_distinct = bool(np.diff(np.sort(flat)).all())

    def table(self, x: Any) -> Symbol:
        return self._t.reshape(self._t.transpose(x, self._order), self._table)

    def from_table(self, table: Symbol) -> Symbol:
        x = self._t.reshape(table, [self._shape[axis] for axis in self._order])
        return self._t.transpose(x, np.argsort(self._order).tolist())

    def rows(self, values: Any) -> Symbol:
        t, shape = self._t, self._rows_shape
        order = [*self._picked_order, *range(len(self.picked), len(shape))]
        spread = t.expand(values if isinstance(values, Symbol) else compact(values), shape)
        return t.reshape(t.transpose(spread, order), (*self.index.shape, self._table[2]))

    def from_rows(self, rows: Symbol) -> Symbol:
        t, shape = self._t, self._rows_shape
        order = [*self._picked_order, *range(len(self.picked), len(shape))]
        return t.transpose(
            t.reshape(rows, [shape[axis] for axis in order]), np.argsort(order).tolist()
        )

    @property
    def _rows_shape(self) -> tuple[int, ...]:
        return (*self.picked, *(self._shape[axis] for axis in self.rest))

    def _counting(self, index: Any, length: int) -> int | None:
        """Find the axis of the result along which a constant index is 0, 1, 2 and so on."""
        if isinstance(index, Symbol) or length == 1:
            return None
        values = compact(np.asarray(index))
        if length not in values.shape or not np.array_equal(values.ravel(), np.arange(length)):
            return None
        return len(self.picked) - values.ndim + values.shape.index(length)

    def _flat(self, indices: Sequence[tuple[Any, int]], from_end: bool) -> Any:
        t = self._t
        flat: Any = np.zeros((), np.int64)
        for number, (index, length) in enumerate(indices):
            if not isinstance(index, Symbol):
                index = compact(np.asarray(index, np.int64)) % length
                if index.size == 1 and picks_an_example(index.item(), length, t.batch):
                    raise Unsupported(LOOPS_OVER_EXAMPLES)
            else:
                index = t.cast(index, "int")
                if from_end:
                    index = t.where(
                        index < 0, t.where(index < -length, index, index + length), index
                    )
                if number:
                    # Past its own axis it would reach the next row, and not fail as the original.
                    outside = functions.logical(t, "add", index < 0, index >= length)
                    index = t.where(outside, -(2**40), index)
            flat = flat * length + index if number else index
        return flat


def picks_an_example(index: int, length: int, batch: int) -> bool:
    """Every batch has its first and last few, but a trace's other places are its own."""
    return length % batch == 0 and _FEW <= index < length - 2


def along(index: Any, axis: int) -> dict[int, Any]:
    """Give the indices that pick with `index` along one axis, and count along the others."""
    return dict(enumerate(np.ix_(*map(np.arange, index.shape)))) | {axis % index.ndim: index}


@idiom
def read(t: Writer, x: Any, indices: Indices, from_end: bool = False) -> Symbol:
    """With `from_end`, the original counts a negative index from the end."""
    places, dtype = _Places(t, x.shape, indices, from_end), t.dtype(x)
    table = places.table(t.cast(x, "int") if dtype == "bool" else x)
    with t.mixing(places.crosses):
        rows = t.apply("gather", table, places.index)
    return t.cast(places.from_rows(rows), dtype)


def take_along(t: Writer, x: Any, index: Any, axis: int, from_end: bool = False) -> Symbol:
    """Pick values along an axis, with indices for each place on the others."""
    axis %= x.ndim
    lengths = enumerate(zip(x.shape, index.shape, strict=True))
    shape = [own if n == axis else max(whole, own) for n, (whole, own) in lengths]
    ranges = np.ix_(*map(np.arange, x.shape))
    return t.expand(read(t, x, dict(enumerate(ranges)) | {axis: index}, from_end), shape)


@idiom
def write(
    t: Writer,
    x: Any,
    indices: Indices,
    values: Any,
    join: Join = "set",
    *,
    from_end: bool = False,
    all_learn: bool = True,
) -> Symbol:
    """Give `x` with the values written or joined into it.

    Of several that are set in one place the last stays, and with `all_learn` each gets its
    gradient. Equal extremes share a gradient.
    """
    dtype, is_extreme = t.dtype(x), join in ("max", "min")
    work: DType = "float" if dtype == "float" or is_extreme else "int"
    x, values = (t.cast(np.asarray(e) if np.isscalar(e) else e, work) for e in (x, values))
    if is_extreme:
        indices = _for_each_value(t, x.shape, indices)
    places = _Places(t, x.shape, indices, from_end)
    table, rows = places.table(x), places.rows(values)
    with t.mixing(places.crosses or t.follows_batch(rows, 1)):
        if join == "add":
            made = t.apply("scatter_add", table, rows, places.index)
        elif join == "set":
            made = _overwritten(t, table, rows, places.index, places.is_distinct, all_learn)
        elif join == "multiply":
            is_hit = t.unsqueeze(functions.one_hot(t, places.index, table.shape[1]), -1)
            made = table * functions.prod(t, t.where(is_hit, t.unsqueeze(rows, 2), 1), [1], False)
        elif join == "max":
            made = _largest(t, table, rows, places.index)
        else:
            made = -_largest(t, -table, -rows, places.index)
    return t.cast(places.from_table(made), dtype)


def _for_each_value(t: Writer, shape: Sequence[int], indices: Indices) -> Indices:
    """Index the other axes too, so that each row is one value."""
    rest = [axis for axis in range(len(shape)) if axis not in indices]
    ones = (1,) * len(rest)
    widened = {
        axis: t.reshape(e, (*e.shape, *ones))
        if isinstance(e, Symbol)
        else e[(..., *[None] * len(rest))]
        for axis, e in indices.items()
    }
    return widened | dict(zip(rest, np.ix_(*(np.arange(shape[a]) for a in rest)), strict=True))


def _spread(t: Writer, table: Symbol, rows: Any, index: Symbol) -> Symbol:
    """Add rows into zeros that have as many rows as the table."""
    zeros = t.cast(np.broadcast_to(0, (*table.shape[:2], rows.shape[2])), t.dtype(rows))
    return t.apply("scatter_add", zeros, rows, index)


def _overwritten(
    t: Writer, table: Symbol, rows: Symbol, index: Symbol, is_distinct: bool, all_learn: bool
) -> Symbol:
    if not is_distinct and index.shape[1] > 1:
        rows, index = _in_order(t, -index, rows, index)
        is_last = functions.not_equal(t, index, _next_of(t, index))
        lost: Any = 0
        if all_learn and t.dtype(rows) == "float":
            finite = t.where(t.apply("abs", rows) < math.inf, rows, 0.0)
            lost = finite - t.apply("stop_gradient", finite)
        rows = t.where(t.unsqueeze(is_last, 2), rows, lost)
    hits = _spread(t, table, t.unsqueeze(t.cast(index <= index, "float"), 2), index)
    return t.where(hits > 0, _spread(t, table, rows, index), table)


def _next_of(t: Writer, index: Symbol) -> Symbol:
    if not t.follows_batch(index, 1):
        return windows.pad(t, t.slice(index, 1, slice(1, None)), [(0, 0), (0, 1)], value=-1)
    # A length that follows the batch cannot be sliced.
    places = t.apply("cumsum", t.cast(index <= index, "int"), axis=1)
    is_end = places >= t.reduce("max", places, [1], True)
    following = t.apply("gather", t.unsqueeze(index, 2), t.where(is_end, 0, places))
    return t.where(is_end, -1, t.reshape(following, index.shape))


def _in_order(t: Writer, keys: Symbol, rows: Symbol, index: Symbol) -> tuple[Symbol, Symbol]:
    """Sort the rows and their indices by falling keys. Equal keys keep their order."""
    with t.tagging("inside"):
        order = t.apply("arg_top_k", keys, count=None)
        moved = t.apply("gather", t.unsqueeze(index, 2), order)
        return t.apply("gather", rows, order), t.reshape(moved, index.shape)


def _largest(t: Writer, table: Symbol, rows: Symbol, index: Symbol) -> Symbol:
    fixed_table, fixed = (t.apply("stop_gradient", each) for each in (table, rows))
    rising = _in_order(t, -t.reshape(fixed, index.shape), fixed, index)
    largest = t.apply("maximum", fixed_table, _overwritten(t, fixed_table, *rising, False, False))
    stays, wins = fixed_table >= largest, fixed >= t.apply("gather", largest, index)
    total = t.apply("scatter_add", t.where(stays, table, 0.0), t.where(wins, rows, 0.0), index)
    count = t.apply("scatter_add", t.cast(stays, "float"), t.cast(wins, "float"), index)
    return total / count
