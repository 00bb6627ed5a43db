"""Translate TensorFlow's trace of a Keras model.

While it is made, calls of Keras's composites are noted, so that those stay whole.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend as kernels

from crosstrain.backends.api import Value
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import calling, user_code
from crosstrain.importers.keras.ops import FUNCTIONS, LAYERS, OPERATIONS
from crosstrain.importers.keras.patching import patched
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer

_SHAPE_READERS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase")


def keeping_outputs(outputs: dict[str, Value]) -> Any:
    def call(real: Any, self: Any, *given: Any, **named: Any) -> Any:
        if tf.is_tensor(output := real(self, *given, **named)):
            outputs.setdefault(self.path or self.name, output)
        return output

    return patched(keras.Layer, "__call__", call)


def place_of(frames: Any) -> str:
    return user_code.place_of(frames, "tensorflow", "keras")


class _Composite(NamedTuple):
    name: str
    handler: Handler
    arguments: list[Any]


class TraceRecord:
    """What Keras did during a trace, by the names or numbers of the operations."""

    def __init__(self, float32_layers: set[int]) -> None:
        self._float32_layers = float32_layers
        self.in_float32: set[int] = set()
        self.results: dict[str, Value] = {}
        self.figures: dict[int, str] = {}
        """The label of the loss or metric that an operation is a part of."""
        self.composites: dict[str, _Composite] = {}
        self.inside_composites: set[int] = set()
        self.modules: dict[str, Value] = {}
        self.layers: dict[int, list[tuple[str, str]]] = {}
        """The path and the class of each layer round an operation, the outermost first."""

    @contextmanager
    def taken(self) -> Iterator[None]:
        owners = {"uniform": [kernels.random, tf.random], "dropout": [kernels.random]}
        with ExitStack() as stack:
            # Keras compiles some convolutions apart, which would hide them from this trace.
            stack.callback(tf.config.run_functions_eagerly, False)
            tf.config.run_functions_eagerly(True)
            for name, handler in FUNCTIONS.items():
                for owner in owners.get(name, [kernels.ops.nn]):
                    stack.enter_context(patched(owner, name, partial(self._call, name, handler)))
            for name, handler in LAYERS.items():
                note = partial(self._call, name, handler)
                stack.enter_context(patched(getattr(keras.layers, name), "call", note))
            stack.enter_context(keeping_outputs(self.modules))
            stack.enter_context(patched(keras.Layer, "__call__", self._layer))
            yield

    def figure(self, label: str, function: calling.Function, *given: Any) -> Value:
        first, value = _operations_so_far(), function(*given)
        self.figures |= dict.fromkeys(range(first, _operations_so_far()), label)
        self.in_float32.update(range(first, _operations_so_far()))
        return value

    def _call(self, name: str, handler: Handler, real: Any, *given: Any, **named: Any) -> Value:
        bound = inspect.signature(real).bind(*given, **named)
        bound.apply_defaults()
        arguments = list(tf.nest.map_structure(_as_tensor, list(bound.arguments.values())))
        if "seed" in bound.arguments:
            # The trace is never run, and making a seed would draw from Python's generator.
            bound.arguments["seed"] = 0
        first, output = _operations_so_far(), tf.identity(real(*bound.args, **bound.kwargs))
        self.inside_composites.update(range(first, _operations_so_far()))
        self.composites[output.op.name] = _Composite(name, handler, arguments)
        return output

    def _layer(self, real: Any, layer: Any, *given: Any, **named: Any) -> Any:
        first, output = _operations_so_far(), real(layer, *given, **named)
        module = layer.path or layer.name, type(layer).__name__
        for number in range(first, _operations_so_far()):
            if number not in self.layers and id(layer) in self._float32_layers:
                self.in_float32.add(number)
            self.layers.setdefault(number, []).insert(0, module)
        return output


def _operations_so_far() -> int:
    return tf.compat.v1.get_default_graph().num_operations()


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value.value) if isinstance(value, keras.Variable) else value


class Translator:
    """Translates a trace, and computes the values that no input or weight reaches."""

    def __init__(self, tracer: Tracer, notes: TraceRecord, named: dict[int, str]) -> None:
        self._tracer, self._notes, self._named = tracer, notes, named
        self._values: dict[str, Any] = {}

    def read(self, graph: Any, xs: Sequence[Symbol]) -> dict[str, Any]:
        tracer, notes, values = self._tracer, self._notes, self._values
        values.update(zip((each.name for each in graph.inputs), xs, strict=False))
        for outer, inner in graph.captures:
            if id(outer) in self._named:
                values[inner.name] = tracer.parameter(self._named[id(outer)])
            elif outer.dtype != tf.resource:
                values[inner.name] = outer.numpy()
        for number, op in self._needed(graph):
            place = place_of((each.filename, each.lineno) for each in op.traceback)
            tracer.enter(notes.figures.get(number, op.type), notes.layers.get(number, ()), place)
            name = notes.composites[op.name].name if op.name in notes.composites else op.type
            # Keras casts only between layers, so what follows a cast in one stays in float32.
            dtype = op.outputs[0].dtype.name if op.outputs else ""
            try:
                with tracer.tagging("float32", number in notes.in_float32 or dtype == "float32"):
                    results = tracer.computed(partial(self._results, op), dtype)
            except Exception as error:
                if place == user_code.UNKNOWN_PLACE and number in notes.layers:
                    place = f"the layer {notes.layers[number][-1][0]}"
                shapes = ([n or 1 for n in y.shape] if y.shape.rank else [] for y in op.outputs)
                results = tracer.refuse(name, error, place, map(tuple, shapes))
            results = results if isinstance(results, list) else [results]
            values.update(zip((each.name for each in op.outputs), results, strict=False))
        tracer.modules = {name: values.get(each.name) for name, each in notes.modules.items()}
        return {label: values[each.name] for label, each in notes.results.items()}

    def _inputs(self, op: Any) -> list[Value]:
        if composite := self._notes.composites.get(op.name):
            return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(composite.arguments)))
        return list(op.inputs)

    def _needed(self, graph: Any) -> list[Any]:
        """A draw that nothing reads still takes its turn, and a write to a weight is refused."""
        notes, found = self._notes, []
        drawing = (n for n, each in notes.composites.items() if each.name in ("dropout", "uniform"))
        needed = {*(each.op.name for each in notes.results.values()), *drawing}
        for number, op in reversed(list(enumerate(graph.get_operations()))):
            writes = op.type.endswith("VariableOp") and op.type.startswith("Assign")
            if op.name in needed or (writes and number not in notes.inside_composites):
                needed.update(each.op.name for each in self._inputs(op))
                if not (op.outputs and op.outputs[0].name in self._values):
                    found.append((number, op))
        return found[::-1]

    def _value(self, given: Any) -> Any:
        if tf.is_symbolic_tensor(given):
            return self._values[given.name]
        return given.numpy() if tf.is_tensor(given) else given

    def _results(self, op: Any) -> Any:
        if composite := self._notes.composites.get(op.name):
            arguments = tf.nest.map_structure(self._value, composite.arguments)
            if composite.name in LAYERS:
                weights = {
                    name: self._tracer.parameter(self._named[id(x.value.handle)])
                    for name, x in vars(arguments[0]).items()
                    if isinstance(x, keras.Variable)
                }
                arguments.insert(1, weights)
            return composite.handler(self._tracer, *arguments)
        inputs = list(map(self._value, op.inputs))
        if op.type == "Const":
            return tf.make_ndarray(op.get_attr("value"))
        if op.type in _CONTROL_FLOW:
            raise Unsupported(DATA_DEPENDENT)
        if op.type.startswith("Assign"):
            raise Unsupported("it changes a variable of the model")
        if op.type == "ShapeN":
            return [np.array(each.shape) for each in op.inputs]
        if op.type in _SHAPE_READERS:
            return _of_shape(op)
        varies = op.op_def.is_stateful or "Placeholder" in op.type
        if not (varies or any(isinstance(x, Symbol) for x in inputs)):
            return _computed(op, inputs)
        if op.type not in OPERATIONS:
            raise Unsupported
        return OPERATIONS[op.type](self._tracer, op, *inputs)


def _of_shape(op: Any) -> np.ndarray:
    shape, dtype = op.inputs[0].shape, op.outputs[0].dtype.as_numpy_dtype
    if op.type.endswith("Like"):
        return np.broadcast_to(dtype(op.type == "OnesLike"), shape)
    return np.array({"Shape": shape, "Size": np.prod(shape), "Rank": len(shape)}[op.type], dtype)


def _computed(op: Any, inputs: list[Any]) -> list[np.ndarray]:
    function = getattr(tf.raw_ops, op.type)
    left = map(tf.constant, inputs, (x.dtype for x in op.inputs))
    named, wanted = {}, inspect.signature(function).parameters
    # The function's inputs come first, in order, and a few have other names than the operation's.
    for name, each in zip(wanted, op.op_def.input_arg, strict=False):
        count = op.get_attr(each.number_attr) if each.number_attr else None
        named[name] = next(left) if count is None else [next(left) for _ in range(count)]
    named |= {each.name: op.get_attr(each.name) for each in op.op_def.attr if each.name in wanted}
    return [np.asarray(each) for each in tf.nest.flatten(function(**named))]
