"""LSTMs, GRUs and plain RNNs. An operation is one layer, in one direction.

Sequences are N×T×C. Weights are as in PyTorch and Paddle: a kernel is O×I, and its gates are in the
order input, forget, candidate and output, or for a GRU reset, update and candidate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from crosstrain.graph.high_level import product
from crosstrain.graph.loops import Symbols, scan
from crosstrain.graph.symbols import Symbol, Writer, idiom


class Weights(NamedTuple):
    kernel: Any
    recurrent_kernel: Any
    bias: Any = None
    recurrent_bias: Any = None
    projection: Any = None
    """An LSTM may multiply its output by this."""


class Steps(NamedTuple):
    """The steps that count. At any other the state is kept, and the output is zero."""

    lengths: Any = None
    mask: Any = None
    repeats_output: bool = False
    """A step that does not count gives the last output again, as Keras's does."""


@idiom
def layer(
    t: Writer,
    kind: str,
    x: Any,
    weights: Weights,
    state: Sequence[Any] = (),
    steps: Steps | None = None,
    **options: Any,
) -> list[Symbol]:
    """Give every step's output, and then the last state. An absent `state` is zeros."""
    forms: dict[str, Callable[..., list[Symbol]]] = {"lstm": lstm, "gru": gru, "rnn": rnn}
    lengths, mask, repeats_output = steps or Steps()
    named = weights._asdict() | dict(zip("hc", state, strict=False))
    named |= {"lengths": lengths, "mask": mask}
    given = {name: t.lift(each) for name, each in named.items() if each is not None}
    with t.mixing(t.follows_batch(x, 1)):
        return forms[kind](t, t.lift(x), **given, repeats_output=repeats_output, **options)


def stacked(
    t: Writer,
    kind: str,
    x: Any,
    weights: Sequence[Sequence[Weights]],
    states: Sequence[Any],
    steps: Steps | None,
    between: Callable[[Symbol], Symbol],
    **options: Any,
) -> list[Symbol]:
    """Run layers of one or two directions. States are stacked on a first axis, as are the last."""
    last: list[list[Symbol]] = []
    for number, directions in enumerate(weights):
        x, outputs = between(x) if number else x, []
        for reverse, own in enumerate(directions):
            state = [_row(t, each, len(last)) for each in states]
            y, *ended = layer(t, kind, x, own, state, steps, reverse=bool(reverse), **options)
            outputs.append(y)
            last.append(ended)
        x = t.concat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return [x, *(t.stack(each, 0) for each in zip(*last, strict=True))]


def _row(t: Writer, state: Any, number: int) -> Any:
    if isinstance(state, Symbol):
        return t.select(state, 0, number)
    return state[number] if state is not None and state[number].any() else None


@product
def lstm(
    t: Writer,
    x: Symbol,
    kernel: Symbol,
    recurrent_kernel: Symbol,
    bias: Symbol | None = None,
    recurrent_bias: Symbol | None = None,
    projection: Symbol | None = None,
    h: Symbol | None = None,
    c: Symbol | None = None,
    lengths: Symbol | None = None,
    mask: Symbol | None = None,
    repeats_output: bool = False,
    reverse: bool = False,
    activation: str = "tanh",
) -> list[Symbol]:
    def cell(t: Writer, state: Symbols, row: Symbol, own: Symbols) -> Symbols:
        i, f, g, o = _gates(t, row + _times(t, state[0], own[0]), 4)
        c = t.apply("sigmoid", f) * state[1] + t.apply("sigmoid", i) * t.apply(activation, g)
        h = t.apply("sigmoid", o) * t.apply(activation, c)
        return h if projection is None else _times(t, h, own[1]), c

    rows = _projected(t, x, kernel, bias, recurrent_bias)
    widths = recurrent_kernel.shape[1], recurrent_kernel.shape[0] // 4
    state = [_started(t, x, *each) for each in zip((h, c), widths, strict=True)]
    own = _turned(t, recurrent_kernel, projection)
    return _run(t, cell, rows, state, own, Steps(lengths, mask, repeats_output), reverse)


@product
def gru(
    t: Writer,
    x: Symbol,
    kernel: Symbol,
    recurrent_kernel: Symbol,
    bias: Symbol | None = None,
    recurrent_bias: Symbol | None = None,
    h: Symbol | None = None,
    lengths: Symbol | None = None,
    mask: Symbol | None = None,
    repeats_output: bool = False,
    reverse: bool = False,
    activation: str = "tanh",
    reset_after: bool = True,
) -> list[Symbol]:
    """Without `reset_after`, the reset gate acts on the state, and not on its product."""
    width = recurrent_kernel.shape[1]

    def cell(t: Writer, state: Symbols, row: Symbol, own: Symbols) -> Symbols:
        inner = _times(t, state[0], own[0])
        inner = inner + own[1] if reset_after and recurrent_bias is not None else inner
        r, z, n = _gates(t, row, 3)
        inner_r, inner_z, *inner_n = _gates(t, inner, 3 if reset_after else 2)
        r, z = t.apply("sigmoid", r + inner_r), t.apply("sigmoid", z + inner_z)
        recalled = r * inner_n[0] if reset_after else _times(t, r * state[0], own[1])
        n = t.apply(activation, n + recalled)
        return (n + z * (state[0] - n),)

    rows, own = _projected(t, x, kernel, bias), _turned(t, recurrent_kernel)
    if not reset_after:
        own = t.split(own[0], 1, (2 * width, width))
        rows = rows if recurrent_bias is None else rows + recurrent_bias
    elif recurrent_bias is not None:
        own.append(recurrent_bias)
    state = [_started(t, x, h, width)]
    return _run(t, cell, rows, state, own, Steps(lengths, mask, repeats_output), reverse)


@product
def rnn(
    t: Writer,
    x: Symbol,
    kernel: Symbol,
    recurrent_kernel: Symbol,
    bias: Symbol | None = None,
    recurrent_bias: Symbol | None = None,
    h: Symbol | None = None,
    lengths: Symbol | None = None,
    mask: Symbol | None = None,
    repeats_output: bool = False,
    reverse: bool = False,
    activation: str = "tanh",
) -> list[Symbol]:
    def cell(t: Writer, state: Symbols, row: Symbol, own: Symbols) -> Symbols:
        return (t.apply(activation, row + _times(t, state[0], own[0])),)

    rows, own = _projected(t, x, kernel, bias, recurrent_bias), _turned(t, recurrent_kernel)
    state = [_started(t, x, h, recurrent_kernel.shape[1])]
    return _run(t, cell, rows, state, own, Steps(lengths, mask, repeats_output), reverse)


def _run(
    t: Writer,
    cell: Callable[[Writer, Symbols, Symbol, Symbols], Symbols],
    rows: Symbol,
    state: list[Symbol],
    constants: Symbols,
    steps: Steps,
    reverse: bool,
) -> list[Symbol]:
    lengths, mask, repeats = steps
    if lengths is not None:
        mask = t.apply("arange", length=rows.shape[0]) < t.unsqueeze(lengths, 1)
    count, repeats = len(state), repeats and mask is not None

    def step(t: Writer, old: Symbols, row: Symbols, own: Symbols) -> tuple[Symbols, Symbols]:
        new = cell(t, old, row[0], own)
        if mask is None:
            return new, new[:1]
        # A repeated output is carried as a further state.
        kept = [t.where(row[1], *pair) for pair in zip((*new, new[0]), old, strict=False)]
        return kept, [kept[-1] if repeats else t.where(row[1], new[0], 0.0)]

    masks = [] if mask is None else [t.unsqueeze(t.transpose(t.cast(mask, "bool"), (1, 0)), 2)]
    start = [*state, t.lift(np.zeros(state[0].shape))] if repeats else state
    *last, outputs = scan(t, step, start, [rows, *masks], constants, reverse)
    return [t.move(outputs, 0, 1), *last[:count]]


def _projected(t: Writer, x: Symbol, kernel: Symbol, *biases: Symbol | None) -> Symbol:
    """Multiply all steps' inputs at once, and put the steps first."""
    given = [each for each in biases if each is not None]
    bias = [sum(given[1:], given[0])] if given else []
    steps = t.move(x, 1, 0)
    # Some frameworks are slow to multiply a stack by one matrix.
    flat = t.reshape(steps, (math.prod(steps.shape[:2]), -1))
    return t.reshape(
        t.apply("linear", flat, kernel, *bias, weight_layout="OI"), (*steps.shape[:2], -1)
    )


def _started(t: Writer, x: Symbol, state: Symbol | None, width: int) -> Symbol:
    return t.lift(np.zeros((x.shape[0], width))) if state is None else state


def _turned(t: Writer, *kernels: Symbol | None) -> list[Symbol]:
    return [t.transpose(each, (1, 0)) for each in kernels if each is not None]


def _times(t: Writer, x: Symbol, kernel: Symbol) -> Symbol:
    return t.apply("matmul", x, kernel)


def _gates(t: Writer, x: Symbol, count: int) -> list[Symbol]:
    return t.split(x, 1, [x.shape[1] // count] * count)
