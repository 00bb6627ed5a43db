"""Translate TensorFlow's trace of a Keras model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from crosstrain.backends.api import Value
from crosstrain.graph import indexing
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.keras import constants
from crosstrain.importers.keras.composites import LAYERS
from crosstrain.importers.keras.ops import OPERATIONS
from crosstrain.importers.keras.recording import TraceRecord, place_of
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer, dtype_named

_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase")
_WRITES: dict[str, Handler] = {
    "AssignVariableOp": lambda _, old, new: new,
    "AssignAddVariableOp": lambda _, old, more: old + more,
    "AssignSubVariableOp": lambda _, old, less: old - less,
    "ResourceScatterUpdate": lambda t, old, index, rows: indexing.write(t, old, {0: index}, rows),
    "ResourceScatterAdd": lambda t, old, at, rows: indexing.write(t, old, {0: at}, rows, "add"),
}
"""A variable's new value, from its old one and the operation's other inputs."""
_UNTRUE_GRADIENT = ("PreventGradient", "ResizeArea", "HSVToRGB")
"""TensorFlow gives these no gradient, or one that is not their own."""


class Translator:
    """Translates a trace, and computes the values that no input or weight reaches."""

    def __init__(self, tracer: Tracer, notes: TraceRecord, weights: dict[str, Any]) -> None:
        self._tracer, self._notes, self._weights = tracer, notes, weights
        self._named = {id(each.value.handle): name for name, each in weights.items()}
        self._learning: set[str] = set()
        """The operations whose results a trainable weight reaches."""
        self._values: dict[str, Any] = {}

    def read(self, graph: Any, xs: Sequence[Symbol]) -> dict[str, Any]:
        tracer, notes, values = self._tracer, self._notes, self._values
        values.update(zip((each.name for each in graph.inputs), xs, strict=False))
        for outer, inner in graph.captures:
            if id(outer) in self._named:
                values[inner.name] = tracer.parameter(self._named[id(outer)])
                if self._weights[self._named[id(outer)]].trainable:
                    self._learning.add(inner.op.name)
            elif outer.dtype != tf.resource:
                values[inner.name] = outer.numpy()
        may_cross = tracer.may_cross
        for number, op, is_read in self._needed(graph):
            place = place_of((each.filename, each.lineno) for each in op.traceback)
            tracer.enter(notes.figures.get(number, op.type), notes.layers.get(number, ()), place)
            name = notes.composites[op.name].name if op.name in notes.composites else op.type
            # Keras casts only between layers, so what follows a cast in one stays in float32.
            dtype = op.outputs[0].dtype.name if op.outputs else ""
            if op.type not in ("StopGradient", *constants.SHAPE_READERS) and any(
                each.op.name in self._learning for each in self._inputs(op)
            ):
                self._learning.add(op.name)
            # A recurrent layer draws its masks in evaluation too, and they drop out of the graph.
            tracer.may_cross = may_cross or (op.name in notes.drawing and not is_read)
            try:
                with tracer.tagging("float32", number in notes.in_float32 or dtype == "float32"):
                    results = tracer.computed(partial(self._results, op), dtype)
            except Exception as error:
                shapes = ([n or 1 for n in y.shape] if y.shape.rank else [] for y in op.outputs)
                known = len(tracer.refusals)
                results = tracer.refuse(name, error, place, map(tuple, shapes))
                layers, new = notes.layers.get(number, ()), tracer.refusals[known:]
                tracer.refusals[known:] = [notes.refusal(*each, layers) for each in new]
            results = results if isinstance(results, list) else [results]
            values.update(zip((each.name for each in op.outputs), results, strict=False))
        tracer.may_cross = may_cross
        tracer.modules = {name: values.get(each.name) for name, each in notes.modules.items()}
        return {label: values[each.name] for label, each in notes.results.items()}

    def _inputs(self, op: Any) -> list[Value]:
        if composite := self._notes.composites.get(op.name):
            return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(composite.arguments)))
        return list(op.inputs)

    def _needed(self, graph: Any) -> list[tuple[int, Any, bool]]:
        """List what the results read, the writes to weights, and every draw, which takes a turn."""
        notes, found = self._notes, []
        read = {each.op.name for each in notes.results.values()}
        for number, op in reversed(list(enumerate(graph.get_operations()))):
            # Any other variable, such as a metric's, is refused only if the results read it.
            writes = (
                not op.outputs
                and any(x.dtype == tf.resource and x.name in self._values for x in op.inputs)
                and number not in notes.inside_composites
            )
            if op.name in read or op.name in notes.drawing or writes:
                read.update(each.op.name for each in self._inputs(op))
                if not (op.outputs and op.outputs[0].name in self._values):
                    found.append((number, op, op.name in read))
        return found[::-1]

    def _value(self, given: Any) -> Any:
        if tf.is_symbolic_tensor(given):
            value = self._values[given.name]
            return self._tracer.latest(value) if given.dtype == tf.resource else value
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
        tracer, inputs = self._tracer, list(map(self._value, op.inputs))
        if (found := constants.without_inputs(op)) is not None:
            return found
        if op.type in _CONTROL_FLOW:
            raise Unsupported(DATA_DEPENDENT)
        if op.type == "ReadVariableOp":
            return tracer.cast(inputs[0], dtype_named(op.outputs[0].dtype.name))
        if op.type in _WRITES:
            tracer.carry(self._values[op.inputs[0].name], _WRITES[op.type](tracer, *inputs))
            return []
        if op.type == "Placeholder":
            raise Unsupported("it reads a variable that is not among the model's weights")
        if not (constants.varies(op) or any(isinstance(x, Symbol) for x in inputs)):
            return constants.computed(op, inputs)
        if op.type in _UNTRUE_GRADIENT and op.name in self._learning:
            raise Unsupported(
                "TensorFlow has no true gradient for it, and a layer before it learns"
            )
        if op.type not in OPERATIONS:
            raise Unsupported
        if not all(each.shape.is_fully_defined() for each in op.outputs):
            raise Unsupported("the shape of its result depends on the data")
        return OPERATIONS[op.type](tracer, op, *inputs)
