"""What the backends' kernels for high-level operations share.

A backend's `kernels.py` has a method for each such operation, with the default form's arguments.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Operations
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import Pads, spatial_axes
from crosstrain.graph.windows import matrix_of

Resizing = Literal["nearest", "linear", "aligned"]
RECURRENT_WEIGHTS = ("kernel", "recurrent_kernel", "bias", "recurrent_bias")
Recurrent = Callable[[Value], list[Value]]
"""A kernel, from N×T×C inputs to every step's output and the last state."""


def is_usual_recurrence(node: Node, graph: Graph) -> bool:
    """Say whether the backends' kernels take this LSTM, GRU or RNN."""
    options, operands = node.attributes, node.attributes["operands"]
    activations = ("tanh", "relu") if node.op == "rnn" else ("tanh",)
    # They run past an example's length, which loses its last cell state.
    cell = node.outputs[2:] if "lengths" in operands else ()
    ends = {*graph.outputs.values(), *graph.updates.values()}
    return (
        options["activation"] in activations
        and options.get("reset_after", True)
        and not (options["repeats_output"] and "lengths" in operands)
        and {"mask", "projection"}.isdisjoint(operands)
        and not any(graph.consumers[each] or each in ends for each in cell)
    )


def over_steps(
    ops: Operations, kernel: Recurrent, x: Value, first: Value, lengths: Value, reverse: bool
) -> list[Value]:
    """Run a kernel that goes forwards through all steps. `first` is the first state."""
    if lengths is None:
        y, *last = kernel(ops.flipped(x) if reverse else x)
        return [ops.flipped(y) if reverse else y, *last]
    steps, count = ops.arange(x.shape[1]), ops.unsqueeze(lengths, 1)
    count = ops.where(count > x.shape[1], count * 0 + x.shape[1], count)
    order = ops.where(steps < count, count - 1 - steps, count * 0 + steps)
    y, _, *others = kernel(ops.gather(x, order) if reverse else x)
    last = ops.reshape(ops.gather(y, ops.slice(order, 1, 0, 1)), (-1, y.shape[2]))
    y = (ops.gather(y, order) if reverse else y) * ops.cast_like(ops.unsqueeze(steps < count, 2), y)
    return [y, ops.where(count > 0, last, first), *others]


def cropped(ops: Operations, x: Value, pads: Pads, layout: str) -> Value:
    """Cut these widths from a map's edges. A negative one adds zeros."""
    widths = [(0, 0)] * len(layout)
    for axis, before, after in zip(spatial_axes(layout), pads[::2], pads[1::2], strict=True):
        if before > 0 or after > 0:
            x = ops.slice(x, axis, max(before, 0), x.shape[axis] - max(after, 0))
        widths[axis] = max(-before, 0), max(-after, 0)
    return ops.pad(x, tuple(widths)) if min(pads) < 0 else x


def transposed_padding(pads: Pads, strides: Any) -> tuple[list[int], list[int], Pads]:
    """Split a crop into PyTorch's and Paddle's `padding` and `output_padding`, and the rest."""
    sides = zip(pads[::2], pads[1::2], strides, strict=True)
    if all(before >= 0 and 0 <= before - after < stride for before, after, stride in sides):
        return list(pads[::2]), np.subtract(pads[::2], pads[1::2]).tolist(), (0,) * len(pads)
    return [0] * len(strides), [0] * len(strides), pads


def resizing(node: Node, graph: Graph, dtype: str) -> Resizing | None:
    """Recognise an `interpolate` of every spatial axis that the frameworks' kernels compute."""
    axes, taps = node.attributes["axes"], node.attributes["taps"]
    shape = graph.types[node.inputs[0]].shape
    if len(axes) != len(shape) - 2 or min(axes) < 1:
        return None
    matrices = [matrix_of(rows, shape[axis]) for axis, rows in zip(axes, taps, strict=True)]
    tolerance = 1e-13 if dtype == "float64" else 1e-6
    kinds: tuple[Resizing, ...] = ("nearest", "linear", "aligned")
    for kind in kinds:
        if all(np.abs(e - _resizing_matrix(kind, *e.shape)).max() < tolerance for e in matrices):
            return kind
    return None


def _resizing_matrix(kind: Resizing, new: int, old: int) -> np.ndarray:
    if kind == "nearest":
        # At any other ratio, the frameworks round differently.
        return np.eye(old)[np.arange(new) * old // new] * (new % old == 0)
    centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    places = np.linspace(0, old - 1, new) if kind == "aligned" else centres
    return np.maximum(0, 1 - np.abs(places[:, None] - np.arange(old)))


def group_norm(
    ops: Operations, x: Value, groups: int, weight: Value, bias: Value, epsilon: float, axis: int
) -> Value:
    """Normalise where the channels lie, as Keras's and Flax's layers do."""
    before, after = (int(np.prod(each)) for each in (x.shape[1:axis], x.shape[axis + 1 :]))
    channels = x.shape[axis]
    flat = ops.reshape(x, (-1, before, channels, after))

    def by_group(values: Value) -> Value:
        # Channel by channel first, since a sum over a few last values is slow.
        means = ops.reshape(
            ops.mean(ops.mean(values, (3,)), (1,)), (-1, groups, channels // groups)
        )
        return ops.reshape(ops.mean(means, (2,), True) + means * 0, (-1, 1, channels, 1))

    centred = flat - by_group(flat)
    scale = ops.rsqrt(by_group(centred * centred) + epsilon)
    scale = scale if weight is None else scale * ops.reshape(weight, (channels, 1))
    y = ops.reshape(centred * scale, (-1, *x.shape[1:]))
    return y if bias is None else ops.bias_add(y, bias, axis)
