"""Write a graph as one writes NumPy, from the operations of another framework's trace.

A model is traced with a batch whose size is a large prime. So its framework works every shape out,
and a length that the prime divides is known to follow the batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, Input, Parameter
from crosstrain.graph.operations import BATCH, PRODUCTS, DType, Shape
from crosstrain.graph.tags import WRAPPING, Tag
from crosstrain.importers.input_spec import InputSpec

_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033)
DATA_DEPENDENT = "control flow that depends on the data"
_KEEPING_VALUES = ("cast", "reshape", "transpose", "slice", "split", "take")
_OVERFLOWING = ("add", "subtract", "multiply", "negative", "abs", "sum", "power", "cast")


class Unsupported(Exception):
    """Its message says what about an operation cannot be carried exactly, if not all of it."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """It is a value of the graph. All other values are constants, and are NumPy's."""

    tracer: "Tracer"
    name: str
    is_float32: bool = False
    """The original has cast it, or what it follows from, to float32 since the last product."""
    is_cast: bool = False
    """Since that cast, its values have only been moved about."""
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        lengths = self.tracer.builder.shape(self.name)
        return tuple(-n * self.tracer.batch if n < 0 else n for n in lengths)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __neg__(self) -> "Symbol":
        return self.tracer.apply("negative", self)

    def __add__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("add", self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("subtract", self, other)

    def __rsub__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("subtract", other, self)

    def __mul__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("multiply", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("divide", other, self)

    def __mod__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("remainder", self, other)

    def __lt__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("less", self, other)

    def __le__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("less_equal", self, other)

    def __gt__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("less", other, self)

    def __ge__(self, other: Any) -> "Symbol":
        return self.tracer.elementwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Tracer:
    """Axes may be negative, as in NumPy."""

    def __init__(
        self, name: str, input_spec: InputSpec, parameters: dict[str, Parameter], training: bool
    ) -> None:
        """`name` is the imported layer's, and `parameters` are under the model's own names."""
        self.name, self.training, self._parameters = name, training, parameters
        lengths = [*input_spec.shape, *(n for each in parameters.values() for n in each.shape)]
        self.batch = next(p for p in _PRIMES if all(n % p for n in lengths if n))
        self._binary: set[str] = set()
        """The values that are known to hold only 0 and 1."""
        self.builder = Builder()
        self.builder.layer = f"{name}.input"
        self.input = self._declare(
            Input(INPUTS, (BATCH, *input_spec.shape), input_spec.dtype, "features")
        )
        self.arguments: tuple[Symbol, ...] = input_spec.arguments(self.input, self.cast)
        self._input_spec, self._ids = input_spec, self.arguments[0]
        self.modules: dict[str, Symbol] = {}
        """It holds what each of the model's modules returned from its first call."""
        self.refusals: list[tuple[str, str]] = []
        """Each is a cause, with its place in the user's code."""
        self.batch_axes: list[int] = []
        """It holds the batch's axis in each random draw, in the model's order."""

    def enter(self, module: str) -> None:
        self.builder.layer = f"{self.name}.{module}"

    def refuse(
        self, operation: str, error: Unsupported, place: str, shapes: Iterable[Shape]
    ) -> Any:
        """Return stand-ins for its results, so that the trace goes on and finds the rest."""
        self.refusals.append((f"{operation}: {error}" if str(error) else operation, place))
        prefix = f"refused/{len(self.refusals)}"
        return [
            self._declare(Input(f"{prefix}/{number}", self._symbolic(shape), "float", "features"))
            for number, shape in enumerate(shapes)
        ]

    def parameter(self, name: str) -> Symbol:
        return self._declare(self._parameters[name])

    def apply(self, op: str, *xs: Any, **attributes: Any) -> Any:
        inputs = [self.lift(x) for x in xs]
        made = self.builder.node(op, *(x.name for x in inputs), **attributes)
        names = [made] if isinstance(made, str) else made
        is_float32 = "float32" in self.builder.tags
        is_cast = any(x.is_float32 for x in inputs)
        if op in PRODUCTS:
            # Some code turns autocast off only when it is on, which leaves a trace just its casts.
            is_cast &= all(x.is_cast for x in xs if isinstance(x, Symbol))
        if is_cast and not is_float32:
            self.builder.tag_last("float32")
            is_float32 = True
        factors = inputs if op == "multiply" else inputs[:1] if op in _KEEPING_VALUES else []
        if factors and all(map(self.is_binary, factors)):
            self._binary.update(names)
        is_float32 &= self.builder.types[names[0]].dtype == "float"
        stays_cast = op in _KEEPING_VALUES and inputs[0].is_cast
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

    def computed(self, operation: Callable[[], Any], dtype: str) -> Any:
        """Trace one of the original's operations, whose result has the type of this name."""
        before = self.builder.last
        with self.tagging("integer", "int" in dtype):
            result = operation()
        last, own = self.builder.last, dtype.rpartition(".")[2]
        is_new = isinstance(result, Symbol) and last is not before
        if last and is_new and last.outputs == (result.name,) and not self.is_binary(result):
            narrow: list[Tag] = ["bool", *WRAPPING]
            for tag in narrow:
                if tag == own and last.op in _OVERFLOWING:
                    self.builder.tag_last(tag)
        return result

    def converted(self, x: Any, dtype: str) -> Any:
        """Trace a cast that the original asks for, to the type of this name."""
        y = self.cast(x, dtype_named(dtype))
        if not isinstance(y, Symbol):
            return y
        if self.dtype(y) == "float":
            return replace(y, is_float32=True, is_cast=True)
        # The sum is a node for `computed` to tag, so that the value wraps round.
        is_narrowed = y is x and dtype.endswith(("int8", "int16")) and not self.is_binary(y)
        return y + 0 if is_narrowed else y

    def is_binary(self, x: Any) -> bool:
        if isinstance(x, Symbol):
            return self.dtype(x) == "bool" or x.name in self._binary
        return bool(np.isin(compact(np.asarray(x)), (0, 1)).all())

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

    def elementwise(self, op: str, *xs: Any) -> Symbol:
        """They are broadcast and promoted. The first of a `where` is its condition."""
        first = int(op == "where")
        is_float = op == "divide" or "float" in map(self.dtype, xs[first:])
        typed = [self.cast(x, "bool") for x in xs[:first]]
        typed += [self.cast(x, "float" if is_float else "int") for x in xs[first:]]
        shape = np.broadcast_shapes(*(_shape(x) for x in xs))
        lifted = [x if isinstance(x, Symbol) else self._constant(x) for x in typed]
        # Equal ranks let a transposition be put off past it.
        ranked = [self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in lifted]
        return self.expand(self.apply(op, *ranked), shape)

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        return self.elementwise("where", condition, a, b)

    def expand(self, x: Any, shape: Sequence[int]) -> Symbol:
        x = self.reshape(x, (1,) * (len(shape) - x.ndim) + tuple(x.shape))
        dtype, is_binary = self.dtype(x), self.is_binary(x)
        for axis, length in enumerate(shape):
            if x.shape[axis] != length:
                along = [length if each == axis else 1 for each in range(len(shape))]
                x = self.apply("add", self.cast(x, "float"), self._zeros(length, along))
                self._binary.update([x.name] if is_binary else [])
        return self.cast(x, dtype)

    def reshape(self, x: Any, shape: Sequence[int]) -> Symbol:
        x, known = self.lift(x), math.prod(n for n in shape if n != -1)
        lengths = tuple(math.prod(x.shape) // known if n == -1 else int(n) for n in shape)
        if lengths == x.shape:
            return x
        if sum(n < 0 for n in self._symbolic(lengths)) > 1:
            raise Unsupported("two axes follow the batch's size")
        return self.apply("reshape", x, shape=self._symbolic(lengths))

    def transpose(self, x: Any, order: Sequence[int]) -> Symbol:
        order = tuple(int(axis) % len(order) for axis in order)
        if list(order) == sorted(order):
            return self.lift(x)
        return self.apply("transpose", x, order=order)

    def move(self, x: Any, source: int, target: int) -> Symbol:
        order = list(range(x.ndim))
        order.insert(target % x.ndim, order.pop(source))
        return self.transpose(x, order)

    def reduce(self, op: str, x: Symbol, axes: Iterable[int], keep: bool) -> Symbol:
        axes = tuple(sorted(self.own_axis(x, axis) for axis in axes))
        x = self.cast(x, "float")
        if op == "mean" and x.ndim == 4 and axes in ((1, 2), (2, 3)) and x.shape[0] == self.batch:
            y = self.apply("global_avg_pool", x, layout="NHWC" if axes == (1, 2) else "NCHW")
            kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
            return self.reshape(y, kept) if keep else y
        return self.apply(op, x, axes=axes, keep=bool(keep)) if axes else x

    def concat(self, xs: Sequence[Any], axis: int) -> Symbol:
        xs = [x for x in xs if math.prod(x.shape)]
        axis = min(self.own_axis(x, axis) for x in xs)
        dtype: DType = "float" if "float" in map(self.dtype, xs) else "int"
        return self.apply("concat", *(self.cast(x, dtype) for x in xs), axis=axis)

    def stack(self, xs: Sequence[Any], axis: int) -> Symbol:
        return self.concat([self.unsqueeze(x, axis) for x in xs], axis)

    def unsqueeze(self, x: Any, axis: int) -> Symbol:
        axis %= x.ndim + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def slice(self, x: Any, axis: int, part: slice) -> Any:
        picked = range(x.shape[axis])[part]
        if picked == range(x.shape[axis]):
            return x
        if not picked:
            return np.zeros([0 if a == axis % x.ndim else n for a, n in enumerate(x.shape)])
        if picked.step < 0:
            return self.take(x, np.array(picked), axis)
        bounds = {"start": picked.start, "stop": picked[-1] + 1, "step": picked.step}
        return self.apply("slice", x, axis=self.own_axis(x, axis), **bounds)

    def select(self, x: Symbol, axis: int, index: int) -> Symbol:
        axis, index = axis % x.ndim, int(index) % x.shape[axis]
        y = self.slice(x, axis, slice(index, index + 1))
        return self.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])

    def split(self, x: Symbol, axis: int, lengths: Iterable[int]) -> list[Symbol]:
        return self.apply("split", x, axis=self.own_axis(x, axis), lengths=tuple(map(int, lengths)))

    def unbind(self, x: Symbol, axis: int) -> list[Symbol]:
        """It is one split, since a slice's gradient would be padded to the whole tensor."""
        axis %= x.ndim
        pieces = self.split(x, axis, [1] * x.shape[axis]) if x.shape[axis] > 1 else [x]
        return [self.reshape(each, x.shape[:axis] + x.shape[axis + 1 :]) for each in pieces]

    def take(self, x: Any, index: Any, axis: int, from_end: bool = False) -> Symbol:
        """With `from_end`, the original counts a negative index from the end."""
        axis = self.own_axis(x, axis)
        if index is self._ids:
            # Some kernels read past a table's end, and say nothing.
            self._input_spec.check_table(x.shape[axis])
        if not isinstance(index, Symbol):
            index = np.asarray(index, np.int64) % x.shape[axis]
        taken = self.apply("take", x, self.reshape(self.cast(index, "int"), (-1,)), axis=axis)
        if from_end and isinstance(index, Symbol):
            self.builder.tag_last("from_end")
        return self.reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))

    def own_axis(self, x: Any, axis: int) -> int:
        """Return it, from 0, unless it is the batch's, which workers and threads divide."""
        if x.shape[axis] % self.batch == 0:
            raise Unsupported("it works across the examples of a batch")
        return int(axis) % x.ndim

    def draw(self, shape: Sequence[int]) -> Symbol:
        """Return integers for `graph.draws` to turn into a mask or into uniform values."""
        axes = [axis for axis, length in enumerate(shape) if length % self.batch == 0]
        if not self.training or len(axes) != 1:
            cause = "for a whole batch at once" if self.training else "in evaluation"
            raise Unsupported(f"it draws at random {cause}")
        keys = self._declare(Input(draws.KEYS, (BATCH, 2), "int", "draws"))
        index = self.apply("arange", length=math.prod(shape) // self.batch)
        first, second = self.split(keys, 1, (1, 1))
        drawn = draws.draws(first, second, index, f"{self.name}/{len(self.batch_axes)}")
        self.batch_axes += axes
        moved = (shape[axes[0]], *(n for axis, n in enumerate(shape) if axis != axes[0]))
        return self.move(self.reshape(drawn, moved), 0, axes[0])

    def _declare(self, source: Input | Parameter) -> Symbol:
        known = source.name in self.builder.types
        return Symbol(self, source.name if known else self.builder.declare(source))

    def _symbolic(self, shape: Iterable[int]) -> Shape:
        return tuple(-n // self.batch if n and n % self.batch == 0 else int(n) for n in shape)

    def _constant(self, x: Any) -> Symbol:
        values = compact(np.asarray(x))
        if any(length and length % self.batch == 0 for length in values.shape):
            raise Unsupported("a constant differs from one example of a batch to the next")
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


def dtype_named(name: str) -> DType:
    """Give the graph's type for a framework's, such as `torch.float32`."""
    if "float16" in name or "float8" in name:
        raise Unsupported("it casts to 16 bits; set the experiment's `precision` instead")
    return "float" if "float" in name else "bool" if "bool" in name else "int"


def _shape(x: Any) -> Shape:
    return x.shape if isinstance(x, Symbol) else np.shape(x)


def compact(values: np.ndarray) -> np.ndarray:
    """Cut the axes along which nothing changes to a length of 1."""
    for axis in range(values.ndim):
        first = values[(*[slice(None)] * axis, slice(1))]
        if not values.strides[axis] or (values == first).all():
            values = first
    return values
