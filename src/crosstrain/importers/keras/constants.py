"""Compute the parts of a TensorFlow trace that no input or weight reaches."""

import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Value

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def varies(op: Any) -> bool:
    return op.op_def.is_stateful or "Placeholder" in op.type


def without_inputs(op: Any) -> list[np.ndarray] | None:
    """Give the results of an operation that reads no values, and None for any other."""
    if op.type == "Const":
        return [tf.make_ndarray(op.get_attr("value"))]
    if op.type not in SHAPE_READERS or not all(x.shape.is_fully_defined() for x in op.inputs):
        return None
    shape, dtype = op.inputs[0].shape, op.outputs[0].dtype.as_numpy_dtype
    if op.type.endswith("Like"):
        return [np.broadcast_to(dtype(op.type == "OnesLike"), shape)]
    if op.type.startswith("Shape"):
        return [np.array(x.shape, dtype) for x in op.inputs]
    return [np.array(np.prod(shape) if op.type == "Size" else len(shape), dtype)]


def computed(op: Any, inputs: list[Any]) -> list[np.ndarray]:
    function = getattr(tf.raw_ops, op.type)
    left = map(tf.constant, inputs, (x.dtype for x in op.inputs))
    named, wanted = {}, inspect.signature(function).parameters
    # The function's inputs come first, in order, and a few have other names than the operation's.
    for name, each in zip(wanted, op.op_def.input_arg, strict=False):
        count = op.get_attr(each.number_attr) if each.number_attr else None
        named[name] = next(left) if count is None else [next(left) for _ in range(count)]
    named |= {each.name: op.get_attr(each.name) for each in op.op_def.attr if each.name in wanted}
    return [np.asarray(each) for each in tf.nest.flatten(function(**named))]


class Folder:
    """Finds values while a trace is still being made, as its loops and branches need."""

    def __init__(self) -> None:
        self._known: dict[Any, list[np.ndarray] | None] = {}

    def __call__(self, x: Value) -> Any:
        """Return None for a value that depends on the data."""
        if not tf.is_symbolic_tensor(x):
            return None if hasattr(x, "assign") else np.asarray(x)
        waiting = [x.op]
        while waiting:
            op = waiting[-1]
            found = without_inputs(op)
            if found is None and not (varies(op) or op.type == "IdentityN"):
                if new := [each.op for each in op.inputs if each.op not in self._known]:
                    waiting += new
                    continue
                inputs = list(map(self._value, op.inputs))
                if not any(each is None for each in inputs):
                    with tf.init_scope():
                        found = computed(op, inputs)
            self._known[waiting.pop()] = found
        return self._value(x)

    def _value(self, x: Value) -> np.ndarray | None:
        found = self._known[x.op]
        return found[x.value_index] if found else None
