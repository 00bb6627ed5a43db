"""Write a graph from the operations of another framework's trace.

A model is traced with the writer's batch, so that its own framework works every shape out.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, Input, Parameter, Scope
from crosstrain.graph.operations import BATCH, DType, Shape
from crosstrain.graph.symbols import Symbol, Unsupported, Writer, idiom
from crosstrain.graph.tags import WRAPPING
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.user_code import UNKNOWN_PLACE, Refusal

DATA_DEPENDENT = "control flow that depends on the data"
_OVERFLOWING = ("add", "subtract", "multiply", "negative", "abs", "sum", "power", "cast")


class Tracer(Writer):
    keeps_operations = True
    keeps_statistics = False
    """Whether a layer that computes with copies of its statistics is to read the tensors."""

    def __init__(
        self, name: str, input_spec: InputSpec, parameters: dict[str, Parameter], training: bool
    ) -> None:
        """`name` is the imported layer's, and `parameters` are under the model's own names."""
        self.name, self.training, self._parameters = name, training, parameters
        shapes = [e.shape for e in input_spec.inputs] + [e.shape for e in parameters.values()]
        super().__init__(Builder(), (n for shape in shapes for n in shape))
        self.may_cross = bool(input_spec.figures)
        self.builder.layer = f"{name}.input"
        fields = {each.name: self._declare(each) for each in input_spec.inputs}
        self.input = fields[INPUTS]
        self.arguments: tuple[Symbol, ...] = input_spec.arguments(fields, self.cast)
        self._input_spec, self._ids = input_spec, self.arguments[0]
        self.modules: dict[str, Any] = {}
        """What each of the model's modules returned from its first call."""
        self.refusals: list[Refusal] = []
        self.batch_axes: list[int | None] = []
        """The batch's axis in each random draw, in the model's order. A draw may have none."""
        self._latest: dict[str, Symbol] = {}

    def enter(self, operation: str, modules: Sequence[tuple[str, str]], line: str) -> None:
        """Give the next nodes a scope: the modules round them, their classes, and a line."""
        self.builder.layer = f"{self.name}.{modules[-1][0] if modules else operation}"
        paths = tuple((f"{self.name}.{path}", kind) for path, kind in modules)
        self.builder.scope = Scope(paths, None if line == UNKNOWN_PLACE else line)

    def take(self, x: Any, index: Any, axis: int, from_end: bool = False) -> Symbol:
        if index is self._ids:
            # Some kernels read past a table's end, and say nothing.
            self._input_spec.check_table(x.shape[axis])
        return super().take(x, index, axis, from_end)

    def refuse(self, operation: str, error: Exception, place: str, shapes: Iterable[Shape]) -> Any:
        """Return stand-ins for its results, so that the trace goes on and finds the rest."""
        if isinstance(error, Unsupported):
            self.refusals.append((f"{operation}: {error}" if str(error) else operation, place))
        elif isinstance(error, CrosstrainError) or not self.refusals:
            # After a refusal, any other error comes from a stand-in of the wrong shape.
            raise error
        prefix = f"refused/{len(self.builder.types)}"
        return [
            self._declare(Input(f"{prefix}/{number}", self._symbolic(shape), "float", "features"))
            for number, shape in enumerate(shapes)
        ]

    def parameter(self, name: str) -> Symbol:
        return self._declare(self._parameters[name])

    def computed(self, operation: Callable[[], Any], dtype: str) -> Any:
        """Trace one of the original's operations, whose result has the type of this name."""
        before = self.builder.last
        with self.tagging("integer", "int" in dtype):
            result = operation()
        last, own = self.builder.last, dtype.rpartition(".")[2]
        if last and last is not before and last.op in _OVERFLOWING and own in ("bool", *WRAPPING):
            is_result = isinstance(result, Symbol) and last.outputs == (result.name,)
            if is_result and not self.is_binary(result):
                self.builder.tag_last(own)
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

    def is_stored(self, x: Any) -> bool:
        """Say whether a value is one of the model's own tensors, as it was before the pass."""
        return isinstance(x, Symbol) and x.name.removeprefix(f"{self.name}.") in self._parameters

    def latest(self, tensor: Symbol) -> Symbol:
        """Give the value that a weight or a buffer has by now in this pass."""
        return self._latest.get(tensor.name, tensor)

    def update(self, tensor: Symbol, value: Symbol) -> None:
        """Make this the tensor's value after the pass, and for the rest of it."""
        self.builder.updates[tensor.name], self._latest[tensor.name] = value.name, value

    @idiom
    def carry(self, tensor: Symbol, value: Any) -> Symbol:
        """Write to one of the model's tensors, and give what later readers of it get."""
        if not self.is_stored(tensor):
            raise Unsupported("it changes a tensor that is neither a weight nor a buffer")
        if any(length % self.batch == 0 for length in np.shape(value)):
            raise Unsupported("it keeps a value for each example of the batch")
        new = self.apply(
            "stop_gradient", self.expand(self.lift(self.cast(value, "float")), tensor.shape)
        )
        # The product is a copy, which no other write can reach.
        self.update(tensor, new * 1.0)
        # An optimizer takes the gradient at the new value, and applies it to that.
        self._latest[tensor.name] = new + (tensor - self.apply("stop_gradient", tensor))
        return self.latest(tensor)

    def draw(self, shape: Sequence[int]) -> Symbol:
        """Return integers for `graph.draws` to turn into a mask or into uniform values."""
        axes = [axis for axis, length in enumerate(shape) if length % self.batch == 0]
        if len(axes) > 1:
            raise Unsupported("it draws at random for each pair of examples")
        with self.mixing(not (self.training and axes)):
            keys = self._keys if axes else self.apply("max", self._keys, axes=(0,), keep=True)
        index = self.apply("arange", length=math.prod(shape) // (self.batch if axes else 1))
        first, second = self.split(keys, 1, (1, 1))
        drawn = draws.draws(first, second, index, f"{self.name}/{len(self.batch_axes)}")
        self.batch_axes.append(axes[0] if axes else None)
        if not axes:
            return self.reshape(drawn, shape)
        moved = (shape[axes[0]], *(n for axis, n in enumerate(shape) if axis != axes[0]))
        return self.move(self.reshape(drawn, moved), 0, axes[0])

    def normal(self, shape: Sequence[int]) -> Symbol:
        return draws.as_normal(self.draw(shape), self.draw(shape), self.apply)

    @property
    def _keys(self) -> Symbol:
        """In evaluation an example's keys are its place in the batch, so that a score repeats."""
        if self.training:
            return self._declare(Input(draws.KEYS, (BATCH, 2), "int", "draws"))
        return self.stack([self.apply("batch_range", self.input)] * 2, 1)

    def _declare(self, source: Input | Parameter) -> Symbol:
        known = source.name in self.builder.types
        return Symbol(self, source.name if known else self.builder.declare(source))


def dtype_named(name: str) -> DType:
    """Give the graph's type for a framework's, such as `torch.float32`."""
    if "float16" in name or "float8" in name:
        raise Unsupported("it casts to 16 bits; set the experiment's `precision` instead")
    return "float" if "float" in name else "bool" if "bool" in name else "int"
