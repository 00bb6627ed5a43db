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
    width, turned = recurrent.shape[1], ops.transpose(recurrent, (1, 0))

    def cell(sums: Value, old_c: Value) -> list[Value]:
        i, f, g, o = ops.split(sums, 1, [width] * 4)
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        return [i, f, g, o, c := f * old_c + i * g, ops.tanh(c)]

    def step(state: list[Value], row: list[Value]) -> _Stepped:
        *_, o, c, bounded = cell(sums := row[0] + ops.matmul(state[0], turned), state[1])
        kept = slopes(state[1], sums) if ops.fuses else [state[1], sums]
        return [h := o * bounded, c], [h, state[0], *kept]

    def slopes(old_c: Value, sums: Value) -> list[Value]:
        i, f, g, o, _, bounded = cell(sums, old_c)
        by_gate = g * i * (1 - i), old_c * f * (1 - f), i * (1 - g * g), bounded * o * (1 - o)
        return [ops.concat(*by_gate, axis=1), o * (1 - bounded * bounded), f]

    def step_back(later: list[Value], row: list[Value]) -> _Stepped:
        dy, to_sums, to_c, f = row
        dh = dy + later[0]
        dc = later[1] + dh * to_c
        d_sums = ops.concat(dc, dc, dc, dh, axis=1) * to_sums
        return [ops.matmul(d_sums, recurrent), dc * f], [d_sums]

    def flat(x: Value) -> Value:
        return ops.reshape(x, (-1, x.shape[2]))

    last, (y, old_h, *kept) = ops.scan(step, list(first), [rows], reverse)

    def backward(dy: Value, *d_last: Value) -> list[Value]:
        given = kept
        if not ops.fuses:  # A few large calls then do the work of many small ones.
            bulk = slopes(*map(flat, kept))
            given = [ops.reshape(x, (rows.shape[0], -1, x.shape[1])) for x in bulk]
        d_first, (d_rows,) = ops.scan(step_back, list(d_last), [dy, *given], not reverse)
        return [d_rows, ops.matmul(flat(d_rows), flat(old_h), transpose_a=True), *d_first]

    return [y, *last], backward
