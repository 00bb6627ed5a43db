"""Translate a recorded pass, an operation at a time.

A jaxpr broadcasts explicitly. Here a broadcast value keeps its axes of length 1 until an operation
needs them filled, so that the graph broadcasts as NumPy does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.graph import Node
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.importers.flax import indexed, layers, marks, ops
from crosstrain.importers.flax.floats import is_float, is_key
from crosstrain.importers.flax.program import BAD_DRAW, DRAW, WRAPPING, Op, Value
from crosstrain.importers.flax.recording import Recording
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer, dtype_named

_WITH_BIAS = ("linear", "conv2d", "conv3d")
_FLOAT32_SHARE = float(np.finfo(np.float32).max) / np.finfo(np.float64).max


class Translator:
    def __init__(self, tracer: Tracer) -> None:
        self._t = tracer
        self._known: dict[Value, Any] = {}
        self._nodes: dict[str, Node] = {}
        """The node that made each result."""

    def read(self, recording: Recording, names: Sequence[str], xs: Sequence[Symbol]) -> Any:
        """`names` are those of the tensors that the program takes ahead of `xs`."""
        t, program = self._t, recording.program
        tensors = {name: t.parameter(name) for name in names}
        self._known = dict(zip(program.inputs, (*tensors.values(), *xs), strict=True))
        for name, value in zip(names, program.inputs, strict=False):
            if not is_float(value):
                self._known[value] = t.cast(tensors[name], dtype_named(value.dtype.name))
            elif value.dtype.itemsize < 4:
                t.refusals.append(("it is kept in 16 bits; set `precision` instead", name))
        for op in program.ops:
            self._translate(op)
        for path, value in program.module_outputs().items():
            if isinstance(x := self._known[value], Symbol) and x.shape == value.shape:
                t.modules[path] = x
        for name, value in recording.written.items():
            try:
                self._write(tensors.get(name), self._full(value))
            except Exception as error:
                t.refuse("a write", error, name, ())
        return {label: t.lift(self._full(x)) for label, x in recording.results.items()}

    def _write(self, tensor: Symbol | None, value: Any) -> None:
        if tensor is None:
            raise Unsupported("it is a key, or not finite; keep keys in an nnx.Rngs")
        node = self._nodes.get(value.name) if isinstance(value, Symbol) else None
        if node and node.op == "batch_norm_training":
            self._t.update(tensor, value)
        else:
            self._t.carry(tensor, value)

    def _translate(self, op: Op) -> None:
        t, (scopes, line) = self._t, op.place
        figure = next((each.path for each in scopes if each.kind == marks.FIGURE), None)
        t.enter(figure or op.name, [] if figure else [(e.path, e.kind) for e in scopes], line)
        try:
            with t.tagging("float32", bool(figure)):
                self._step(op)
        except Exception as error:
            stand_ins = t.refuse(op.name, error, line, (each.shape for each in op.outputs))
            self._known.update(zip(op.outputs, stand_ins, strict=True))

    def _step(self, op: Op) -> None:
        made = self._results(op)
        made = made if isinstance(made, list | tuple) else [made]
        self._known.update(zip(op.outputs, made, strict=True))
        if last := self._t.builder.last:
            self._nodes |= dict.fromkeys(last.outputs, last)

    def _results(self, op: Op) -> Any:
        t = self._t
        if op.name.startswith(("gather", "scatter")) and op.name in indexed.PRIMITIVES:
            x, index, *values = op.inputs
            if isinstance(columns := self._known.get(index), indexed.Columns):
                given = self._full(x), columns, *map(self._full, values)
                return self._typed(op, partial(indexed.PRIMITIVES[op.name], t, op, *given))
        xs = list(map(self._short, op.inputs))
        if op.name == DRAW:
            return _drawn(t, op)
        if op.name == BAD_DRAW:
            raise Unsupported(op.params["cause"])
        if any(each.is_random for each in op.inputs) and op.holds("random_bits"):
            raise Unsupported("only uniform, normal and Bernoulli draws are supported")
        if op.name == "broadcast_in_dim" and not is_key(op.inputs[0]):
            return _broadcast(t, op, self._short(op.inputs[0]))
        if not any(isinstance(each, Symbol) for each in xs):
            return self._folded(op, xs)
        if op.name in ("cond", "while"):
            raise Unsupported(DATA_DEPENDENT)
        if op.body:
            return self._whole(op)
        if op.name == "concatenate" and indexed.are_columns(op):
            return indexed.Columns(list(map(self._full, op.inputs)))
        if op.name == "add" and (fused := self._with_bias(op, xs[0])):
            return fused
        if op.name in ops.ELEMENTWISE:
            return self._typed(op, partial(ops.ELEMENTWISE[op.name], t, op, *xs))
        if not (handler := ops.PRIMITIVES.get(op.name) or indexed.PRIMITIVES.get(op.name)):
            raise Unsupported
        return self._typed(op, partial(handler, t, op, *map(self._full, op.inputs)))

    def _typed(self, op: Op, translate: Any) -> Any:
        """Give the results the original's types, since the graph reduces and compares in others."""
        t, dtype = self._t, op.outputs[0].dtype
        if dtype.kind == "c":
            raise Unsupported("its numbers are complex")
        if dtype.name in ("uint16", "uint32", "uint64") and op.name in WRAPPING[1:]:
            raise Unsupported(f"it may wrap round in {dtype.name}")

        def typed() -> Any:
            made = translate()
            pairs = zip(made if isinstance(made, list) else [made], op.outputs, strict=True)
            ys = [
                t.cast(y, "float" if is_float(e) else dtype_named(e.dtype.name)) for y, e in pairs
            ]
            return ys if len(ys) > 1 else ys[0]

        if op.name in WRAPPING:
            return t.computed(typed, dtype.name.replace("int64", "int32"))
        is_cast = op.name == "convert_element_type"
        return t.computed(typed, dtype.name if is_cast else "int" if dtype.kind in "iu" else "")

    def _whole(self, op: Op) -> Any:
        """Keep a marked operation or one of JAX's functions whole, or else go through its body."""
        assert op.body
        is_mark = "operands" in op.params
        if handler := (layers.MARKS if is_mark else layers.FUNCTIONS).get(op.name):
            try:
                if not is_mark:
                    return handler(self._t, *map(self._full, op.inputs))
                operands = {
                    name: self._short(x) if name in layers.BROADCAST else self._full(x)
                    for name, x in zip(op.params["operands"], op.inputs, strict=True)
                }
                if op.name == "batch_norm" and op.params["options"]["momentum"] is not None:
                    self._check_stored(operands["mean"], operands["var"])
                return handler(self._t, **operands, **op.params["options"])
            except Unsupported:
                pass
        if not is_mark:
            self._known.update(zip(op.body.inputs, map(self._short, op.inputs), strict=True))
        for each in op.body.ops:
            self._step(each)
        return list(map(self._short, op.body.outputs))

    def _check_stored(self, *statistics: Any) -> None:
        """The graph's own batch norm moves whole tensors, and only in training."""
        for each in statistics:
            node = self._nodes.get(each.name) if isinstance(each, Symbol) else None
            is_tensor = isinstance(each, Symbol) and each.name.startswith(f"{self._t.name}.")
            if not (
                self._t.training and (is_tensor or (node and node.op == "batch_norm_training"))
            ):
                raise Unsupported

    def _with_bias(self, op: Op, y: Any) -> Symbol | None:
        """Let a layer's product add its bias, as the kernels do, and in the same precision."""
        t, node, shaping = self._t, self._nodes.get(getattr(y, "name", "")), op.inputs[1].maker
        is_layer = op.place.scopes and op.place.scopes[-1].package.endswith(".linear")
        if not (is_layer and node and node.op in _WITH_BIAS and len(node.inputs) == 2 and shaping):
            return None
        if shaping.name != "reshape" or shaping.inputs[0].shape != y.shape[-1:]:
            return None
        given = *(Symbol(t, name) for name in node.inputs), self._full(shaping.inputs[0])
        with t.tagging("float32", "float32" in node.tags):
            return t.apply(node.op, *given, **node.attributes)

    def _folded(self, op: Op, xs: list[Any]) -> list[Any]:
        if op.name in ops.ELEMENTWISE and not any(map(is_key, op.inputs)):
            made = op.function(*np.broadcast_arrays(*xs))
        else:
            made = op.function(*map(self._full, op.inputs))
        return [y if is_key(y) else compact(np.asarray(y)) for y in made]

    def _short(self, value: Value) -> Any:
        x = self._known.get(value, value.constant)
        if isinstance(x, indexed.Columns):
            x = self._known[value] = self._t.concat(x.parts, -1)
        if isinstance(x, Symbol) or is_key(x):
            return x
        x = np.asarray(x)
        if x.dtype == np.float64 and not x.shape and 1e300 < abs(x) < np.inf:
            # JAX's own masks take the largest number of the type that they are traced in.
            return x * _FLOAT32_SHARE
        return x

    def _full(self, value: Value) -> Any:
        if (x := self._short(value)).shape == value.shape:
            return x
        return (self._t.expand if isinstance(x, Symbol) else np.broadcast_to)(x, value.shape)


def _broadcast(t: Tracer, op: Op, x: Any) -> Any:
    lengths = dict(zip(op.params["broadcast_dimensions"], x.shape, strict=False))
    shape = [lengths.get(axis, 1) for axis in range(len(op.outputs[0].shape))]
    return t.reshape(x, shape) if isinstance(x, Symbol) else x.reshape(shape)


def _drawn(t: Tracer, op: Op) -> Symbol:
    shape, kind = op.outputs[0].shape, op.params["kind"]
    if kind == "bernoulli":
        return draws.is_below(t.draw(shape), op.params["chance"])
    return t.normal(shape) if kind == "normal" else draws.as_uniform(t.draw(shape))
