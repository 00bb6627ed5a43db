"""Write a graph as one writes NumPy.

The batch's size is a large prime here, so a length that the prime divides is known to follow it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import accumulate, pairwise
from typing import Any, TypeVar, cast

import numpy as np

from crosstrain.graph import batch_constants
from crosstrain.graph.builder import Builder
from crosstrain.graph.operations import DType, Shape, is_product
from crosstrain.graph.tags import Tag

_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033)
_DATA_MOVEMENT = (
    *("cast", "reshape", "transpose", "slice", "split", "take", "gather"),
    *("flip", "pad_from_inside", "pixel_shuffle", "pixel_unshuffle"),
)
ACROSS_BATCH = "it works across the examples of a batch"


class Unsupported(Exception):
    """An operation cannot be imported exactly. A message, if any, says which part of it."""


Form = TypeVar("Form", bound=Callable[..., Any])


def idiom(form: Form) -> Form:
    """Mark a function that writes in several nodes what a person writes in one call.

    `port` prints the call, and not the nodes.
    """

    @wraps(form)
    def call(t: "Writer", *given: Any, **named: Any) -> Any:
        return t.written(form, given, named)

    return cast(Form, call)


def _operator(op: str) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda x, other: x.writer.elementwise(op, x, other)


def _reflected(op: str) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda x, other: x.writer.elementwise(op, other, x)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the graph. All other values are constants, and are NumPy's."""

    writer: "Writer"
    name: str
    is_float32: bool = False
    """The original has cast it, or what it follows from, to float32 since the last product."""
    is_cast: bool = False
    """Since that cast, its values have only been moved about."""
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        lengths = self.writer.builder.shape(self.name)
        return tuple(-n * self.writer.batch if n < 0 else n for n in lengths)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __neg__(self) -> "Symbol":
        return self.writer.apply("negative", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __mod__ = _operator("remainder")
    __lt__, __gt__ = _operator("less"), _reflected("less")
    __le__, __ge__ = _operator("less_equal"), _reflected("less_equal")


class Writer:
    """Adds nodes to a builder. Axes may be negative, as in NumPy."""

    keeps_operations = False
    """Whether a high-level operation becomes one node, and not its default form."""
    may_cross = False
    """Whether operations may work across the examples of a batch, as those of a loss do."""
    input: Symbol
    """The value from which a constant takes the batch's size."""

    def __init__(self, builder: Builder, lengths: Iterable[int]) -> None:
        """`lengths` are those that must not be taken for a multiple of the batch's size."""
        self.builder, taken = builder, set(filter(None, lengths))
        self.batch = next(prime for prime in _PRIMES if all(n % prime for n in taken))
        self._binary: set[str] = set()
        """The values that are known to hold only 0 and 1."""

    def written(self, form: Callable[..., Any], given: Any, named: Any) -> Any:
        return form(self, *given, **named)

    @idiom
    def apply(self, op: str, *xs: Any, **attributes: Any) -> Any:
        inputs = [self.lift(x) for x in xs]
        attributes = {name: _plain(each) for name, each in attributes.items()}
        made = self.builder.node(op, *(x.name for x in inputs), **attributes)
        names = [made] if isinstance(made, str) else made
        if self.may_cross and _batch_axes(self.builder.shape(names[0])) > 1:
            self.builder.tag_last("mixes")
        is_float32 = "float32" in self.builder.tags
        is_cast = any(x.is_float32 for x in inputs)
        if is_product(op):
            # Some code turns autocast off only when it is on, which leaves a trace just its casts.
            is_cast &= all(x.is_cast for x in xs if isinstance(x, Symbol))
        if is_cast and not is_float32:
            self.builder.tag_last("float32")
            is_float32 = True
        factors = inputs if op == "multiply" else inputs[:1] if op in _DATA_MOVEMENT else []
        if factors and all(map(self.is_binary, factors)):
            self._binary.update(names)
        is_float32 &= self.builder.types[names[0]].dtype == "float"
        stays_cast = op in _DATA_MOVEMENT and inputs[0].is_cast
        results = [Symbol(self, name, is_float32, stays_cast) for name in names]
        return results[0] if isinstance(made, str) else results

    def tagged(self, tag: Tag, x: Symbol) -> Symbol:
        """Tag the node that has just made `x`."""
        self.builder.tag_last(tag)
        return x

    @contextmanager
    def tagging(self, tag: Tag, applies: bool = True) -> Iterator[None]:
        """Give this tag to the nodes that are made meanwhile, or keep it from them."""
        outer = self.builder.tags
        others = tuple(each for each in outer if each != tag)
        self.builder.tags = (*others, tag) if applies else others
        try:
            yield
        finally:
            self.builder.tags = outer

    def mixing(self, applies: bool = True) -> AbstractContextManager[None]:
        """Tag the nodes that are made meanwhile as needing the whole batch in one place."""
        if applies and not self.may_cross:
            raise Unsupported(ACROSS_BATCH)
        return self.tagging("mixes") if applies else nullcontext()

    def follows_batch(self, x: Any, axis: int) -> bool:
        return x.shape[axis] % self.batch == 0

    @cached_property
    def batch_size(self) -> Symbol:
        with self.tagging("integer", False):
            return self.apply("batch_size", self.input)

    def is_binary(self, x: Any) -> bool:
        if isinstance(x, Symbol):
            return self.dtype(x) == "bool" or x.name in self._binary
        return bool(np.isin(compact(np.asarray(x)), (0, 1)).all())

    @idiom
    def lift(self, x: Any) -> Symbol:
        return x if isinstance(x, Symbol) else self.expand(self._constant(x), np.shape(x))

    def dtype(self, x: Any) -> DType:
        if isinstance(x, Symbol):
            return self.builder.types[x.name].dtype
        kind = np.asarray(x).dtype.kind
        return "float" if kind == "f" else "bool" if kind == "b" else "int"

    def cast(self, x: Any, dtype: DType) -> Any:
        if self.dtype(x) == dtype:
            return x
        if isinstance(x, Symbol):
            return self.apply("cast", x, dtype=dtype)
        kind = {"float": np.float64, "int": np.int64, "bool": np.bool_}[dtype]
        return np.broadcast_to(compact(np.asarray(x)).astype(kind), np.shape(x))

    @idiom
    def elementwise(self, op: str, *xs: Any) -> Symbol:
        """Broadcast and promote the operands. The first of a `where` is its condition."""
        first = int(op == "where")
        is_float = op == "divide" or "float" in map(self.dtype, xs[first:])
        typed = [self.cast(x, "bool") for x in xs[:first]]
        typed += [self.cast(x, "float" if is_float else "int") for x in xs[first:]]
        shape = np.broadcast_shapes(*(np.shape(x) for x in xs))
        lifted = [x if isinstance(x, Symbol) else self._constant(x) for x in typed]
        # Equal ranks let a transposition be put off past it.
        ranked = [self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in lifted]
        return self.expand(self.apply(op, *ranked), shape)

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        return self.elementwise("where", condition, a, b)

    @idiom
    def expand(self, x: Any, shape: Sequence[int]) -> Symbol:
        x = self.reshape(x, (1,) * (len(shape) - x.ndim) + tuple(x.shape))
        dtype, is_binary = self.dtype(x), self.is_binary(x)
        for axis, length in enumerate(shape):
            if x.shape[axis] != length:
                along = [length if each == axis else 1 for each in range(len(shape))]
                x = self.apply("add", self.cast(x, "float"), self._zeros(length, along))
                self._binary.update([x.name] if is_binary else [])
        return self.cast(x, dtype)

    @idiom
    def reshape(self, x: Any, shape: Sequence[int]) -> Symbol:
        x, known = self.lift(x), math.prod(n for n in shape if n != -1)
        lengths = tuple(math.prod(x.shape) // known if n == -1 else int(n) for n in shape)
        if lengths == x.shape:
            return x
        if _batch_axes(self._symbolic(lengths)) < 2 and (math.prod(lengths) or 1) % self.batch**2:
            return self.apply("reshape", x, shape=self._symbolic(lengths))
        if not self.may_cross or [n for n in lengths if n != 1] != [n for n in x.shape if n != 1]:
            raise Unsupported("two axes follow the batch's size")
        dtype = self.dtype(x)
        x = self.reduce("sum", x, [axis for axis, n in enumerate(x.shape) if n == 1], False)
        for axis in (axis for axis, n in enumerate(lengths) if n == 1):
            x = self.apply("unsqueeze", x, axis=axis)
        return self.cast(x, dtype)

    def transpose(self, x: Any, order: Sequence[int]) -> Symbol:
        order = tuple(int(axis) % len(order) for axis in order)
        if list(order) == sorted(order):
            return self.lift(x)
        return self.apply("transpose", x, order=order)

    def move(self, x: Any, source: int, target: int) -> Symbol:
        order = list(range(x.ndim))
        order.insert(target % x.ndim, order.pop(source))
        return self.transpose(x, order)

    @idiom
    def reduce(self, op: str, x: Symbol, axes: Iterable[int], keep: bool) -> Symbol:
        axes = tuple(sorted(int(axis) % x.ndim for axis in axes if x.ndim))
        x = self.cast(x, "float")
        if any(self.follows_batch(x, axis) for axis in axes):
            with self.mixing(op == "max" or not self.may_cross):
                y = self.apply("max" if op == "max" else "batch_sum", x, axes=axes, keep=bool(keep))
            return y / self.count(x, axes) if op == "mean" else y
        if op == "mean" and x.ndim == 4 and axes in ((1, 2), (2, 3)) and x.shape[0] == self.batch:
            y = self.apply("global_avg_pool", x, layout="NHWC" if axes == (1, 2) else "NCHW")
            kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
            return self.reshape(y, kept) if keep else y
        return self.apply(op, x, axes=axes, keep=bool(keep)) if axes else x

    def count(self, x: Any, axes: Iterable[int]) -> Any:
        """Count the values along these axes, at whatever size the batch has."""
        count: Any = 1
        for axis in axes:
            follows = self.follows_batch(x, axis)
            count *= self.batch_size * (x.shape[axis] // self.batch) if follows else x.shape[axis]
        return count

    @idiom
    def concat(self, xs: Sequence[Any], axis: int) -> Symbol:
        xs = [x for x in xs if math.prod(x.shape)]
        follow = {self.follows_batch(x, axis) for x in xs}
        if len(follow) > 1:
            raise Unsupported(ACROSS_BATCH)
        dtype: DType = "float" if "float" in map(self.dtype, xs) else "int"
        with self.mixing(True in follow):
            return self.apply("concat", *(self.cast(x, dtype) for x in xs), axis=axis % xs[0].ndim)

    @idiom
    def stack(self, xs: Sequence[Any], axis: int) -> Symbol:
        return self.concat([self.unsqueeze(x, axis) for x in xs], axis)

    def unsqueeze(self, x: Any, axis: int) -> Symbol:
        axis %= x.ndim + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    @idiom
    def slice(self, x: Any, axis: int, part: slice) -> Any:
        picked = range(x.shape[axis])[part]
        if picked == range(x.shape[axis]):
            return x
        if not picked:
            return np.zeros([0 if a == axis % x.ndim else n for a, n in enumerate(x.shape)])
        if picked.step < 0:
            return self.take(x, np.array(picked), axis)
        ends = divmod(picked.start, self.batch), divmod(picked.stop, self.batch)
        if self.follows_batch(x, axis) and picked.step == 1 and not (ends[0][1] or ends[1][1]):
            # Whole batches that were joined, such as two views of each example.
            before, after = x.shape[: axis % x.ndim], x.shape[axis % x.ndim + 1 :]
            with self.mixing():
                x = self.reshape(x, (*before, -1, self.batch, *after))
                x = self.slice(x, len(before), slice(ends[0][0], ends[1][0]))
                return self.reshape(x, (*before, len(picked), *after))
        bounds = {"start": picked.start, "stop": picked[-1] + 1, "step": picked.step}
        return self.apply("slice", x, axis=self.own_axis(x, axis), **bounds)

    @idiom
    def select(self, x: Symbol, axis: int, index: int) -> Symbol:
        axis, index = axis % x.ndim, int(index) % x.shape[axis]
        y = self.slice(x, axis, slice(index, index + 1))
        return self.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])

    @idiom
    def split(self, x: Symbol, axis: int, lengths: Iterable[int]) -> list[Symbol]:
        if self.follows_batch(x, axis):
            ends = accumulate(map(int, lengths), initial=0)
            return [self.slice(x, axis, slice(*pair)) for pair in pairwise(ends)]
        return self.apply("split", x, axis=self.own_axis(x, axis), lengths=tuple(map(int, lengths)))

    @idiom
    def unbind(self, x: Symbol, axis: int) -> list[Symbol]:
        """Unbind with one split, since a slice's gradient would be padded to the whole tensor."""
        axis %= x.ndim
        pieces = self.split(x, axis, [1] * x.shape[axis]) if x.shape[axis] > 1 else [x]
        return [self.reshape(each, x.shape[:axis] + x.shape[axis + 1 :]) for each in pieces]

    @idiom
    def take(self, x: Any, index: Any, axis: int, from_end: bool = False) -> Symbol:
        """With `from_end`, the original counts a negative index from the end."""
        axis = self.own_axis(x, axis)
        if not isinstance(index, Symbol):
            index = np.asarray(index, np.int64) % x.shape[axis]
        taken = self.apply("take", x, self.reshape(self.cast(index, "int"), (-1,)), axis=axis)
        if from_end and isinstance(index, Symbol):
            self.builder.tag_last("from_end")
        return self.reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))

    def own_axis(self, x: Any, axis: int) -> int:
        """Count an axis from 0. Refuse the batch axis, which workers and threads divide."""
        if self.follows_batch(x, axis):
            raise Unsupported(ACROSS_BATCH)
        return int(axis) % x.ndim

    def _symbolic(self, shape: Iterable[int]) -> Shape:
        return tuple(-n // self.batch if n and n % self.batch == 0 else int(n) for n in shape)

    def _constant(self, x: Any) -> Symbol:
        values = compact(np.asarray(x))
        if any(length and length % self.batch == 0 for length in values.shape):
            with self.tagging("mixes"):
                if self.may_cross and (made := batch_constants.array(self, values)):
                    return made
            raise Unsupported("a constant differs from one example of a batch to the next")
        if self.may_cross and values.size == 1:
            with self.tagging("integer", False):
                if made := batch_constants.number(self, float(values.item())):
                    return self.reshape(self.cast(made, self.dtype(values)), values.shape)
        name = self.builder.constant(values.tolist(), self.dtype(values))
        self._binary.update([name] if self.is_binary(values) else [])
        return Symbol(self, name)

    def _zeros(self, length: int, shape: Sequence[int]) -> Symbol:
        if length % self.batch:
            return Symbol(self, self.builder.constant(np.zeros(shape).tolist()))
        # Only an input knows the batch's size.
        flat = self.reshape(self.input, (self.batch, -1))
        zeros = self.apply("stop_gradient", self.cast(self.slice(flat, 1, slice(1)), "float")) * 0
        self.builder.tag_last("zeros")
        return self.reshape(self.expand(zeros, (self.batch, length // self.batch)), shape)


def _plain(value: Any) -> Any:
    """TensorFlow takes NumPy's integers for int64, which some gradients refuse as an axis."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _batch_axes(shape: Shape) -> int:
    return sum(length < 0 for length in shape)


def compact(values: np.ndarray) -> np.ndarray:
    """Cut the axes along which nothing changes to a length of 1."""
    for axis in range(values.ndim):
        first = values[(*[slice(None)] * axis, slice(1))]
        if (
            not values.strides[axis]
            or ((values == first) | (values != values) & (first != first)).all()
        ):
            values = first
    return values
