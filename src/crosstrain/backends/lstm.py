"""An LSTM with its gradient written out, for frameworks that compile a loop.

Only one thin product a step stays in each of the two loops. The weights' gradients are one product
each, over all steps.
"""

from typing import Any

from crosstrain.backends import kernels
from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward, Operations

DESCRIPTION = "LSTMs with their gradients written out"
_Stepped = tuple[list[Value], list[Value]]


def lstm(ops: Operations, x: Value, lengths: Value, reverse: bool, **given: Any) -> list[Value]:
    kernel, recurrent, *biases = (given[name] for name in kernels.RECURRENT_WEIGHTS)
    (gates, width), (_, steps, inputs) = recurrent.shape, x.shape
    zeros = ops.cast_like(ops.unsqueeze(ops.batch_range(x), 1) * 0 + ops.arange(width) * 0, x)
    first = [zeros if given[name] is None else given[name] for name in "hc"]
    own = [each for each in biases if each is not None]
    bias = [sum(own[1:], own[0])] if own else []

    def run(x: Value, reverse: bool = False) -> list[Value]:
        rows = ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, inputs))
        rows = ops.reshape(ops.linear(rows, kernel, *bias, weight_layout="OI"), (steps, -1, gates))
        y, *last = ops.with_gradient(lambda *xs: _loop(ops, reverse, *xs), rows, recurrent, *first)
        return [ops.transpose(y, (1, 0, 2)), *last]

    if lengths is None:
        return run(x, reverse)
    return kernels.over_steps(ops, run, x, first[0], lengths, reverse)


def _loop(
    ops: Operations, reverse: bool, rows: Value, recurrent: Value, *first: Value
) -> tuple[list[Value], Backward]:
    (gates, width), turned = recurrent.shape, ops.transpose(recurrent, (1, 0))

    def step(state: list[Value], row: list[Value]) -> _Stepped:
        i, f, g, o = ops.split(row[0] + ops.matmul(state[0], turned), 1, [width] * 4)
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        bounded = ops.tanh(c := f * state[1] + i * g)
        return [h := o * bounded, c], [h, *state, i, f, g, o, bounded]

    def step_back(later: list[Value], row: list[Value]) -> _Stepped:
        dy, old_c, i, f, g, o, bounded = row
        dh = dy + later[0]
        dc = later[1] + dh * o * (1 - bounded * bounded)
        d_gates = ops.concat(
            dc * g * i * (1 - i),
            dc * old_c * f * (1 - f),
            dc * i * (1 - g * g),
            dh * bounded * o * (1 - o),
            axis=1,
        )
        return [ops.matmul(d_gates, recurrent), dc * f], [d_gates]

    last, (y, old_h, *kept) = ops.scan(step, list(first), [rows], reverse)

    def backward(dy: Value, *d_last: Value) -> list[Value]:
        d_first, (d_rows,) = ops.scan(step_back, list(d_last), [dy, *kept], not reverse)
        flat = ops.reshape(d_rows, (-1, gates)), ops.reshape(old_h, (-1, width))
        return [d_rows, ops.matmul(*flat, transpose_a=True), *d_first]

    return [y, *last], backward
