"""Paddle's recurrent layers: its `rnn` operator, and its loop over a cell."""

import importlib
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.graph import recurrent
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import stateful
from crosstrain.importers.tracer import Tracer

_LAYERS = importlib.import_module("paddle.nn.layer.rnn")
_CELLS = {paddle.nn.LSTMCell: "LSTM", paddle.nn.GRUCell: "GRU", paddle.nn.SimpleRNNCell: "RNN"}


def recurrent_layers(
    t: Tracer, op: Any, x: Symbol, states: Any, tensors: Any, lengths: Any, _: Any
) -> list[Any]:
    """The steps are the first axis. `tensors` has all the kernels, and then all the biases."""
    options, half = op.attrs(), len(tensors) // 2
    kind, _, activation = options["mode"].lower().partition("_")
    cells = [
        recurrent.Weights(*tensors[n : n + 2], *tensors[half + n : half + n + 2])
        for n in range(0, half, 2)
    ]
    ways = 1 + options["is_bidirec"]
    rate = 0.0 if options["is_test"] else float(np.float32(options["dropout_prob"]))
    y, *last = recurrent.stacked(
        t,
        kind,
        t.move(x, 0, 1),
        [cells[n : n + ways] for n in range(0, len(cells), ways)],
        states,
        recurrent.Steps(lengths),
        lambda x: stateful.dropout(t, x, rate),
        activation=activation or "tanh",
    )
    return [t.move(y, 1, 0), None, tuple(last)]


def layer_by_layer() -> AbstractContextManager[object]:
    """Run Paddle's kernel on one layer at a time, so that the dropout between takes given draws."""
    kernel = _C_ops.rnn

    def rnn(x: Value, states: Any, tensors: Any, lengths: Any, memory: Any, *options: Any) -> Any:
        rate, is_bidirectional, _, width, depth, mode, seed, is_test = options
        ways, last = 1 + is_bidirectional, []
        states = [states] if isinstance(states, paddle.Tensor) else states
        for n in range(depth):
            if n:
                dropped = paddle.nn.functional.dropout(
                    x.transpose([1, 0, 2]), rate, None, not is_test
                )
                x = dropped.transpose([1, 0, 2])
            own = [tensors[2 * ways * at + k] for at in (n, depth + n) for k in range(2 * ways)]
            start = [each[n * ways : (n + 1) * ways] for each in states]
            # The kernel has no gradient in evaluation, which differs only by its dropout.
            how = 0.0, is_bidirectional, x.shape[2], width, 1, mode, seed, False
            x, _, ended = kernel(x, start, own, lengths, memory, *how)
            last.append(ended)
        return x, None, [paddle.concat(each) for each in zip(*last, strict=True)]

    return patch.object(_C_ops, "rnn", rnn)


def without_loops() -> AbstractContextManager[object]:
    """Keep a trace from writing a cell's steps as a loop over arrays."""
    return patch.object(_LAYERS, "_rnn_static_graph", paddle.jit.not_to_static(_over_cell))


def _over_cell(
    cell: Any, x: Value, state: Any, lengths: Any, time_major: bool, reverse: bool, **named: Any
) -> Any:
    """One of Paddle's own cells becomes an `rnn` operator, and any other is unrolled."""
    kind, tensors = _CELLS.get(type(cell)), cell.parameters()
    is_plain = len(tensors) == 4 and not cell._buffers and not getattr(cell, "proj_size", 0)
    # Past an example's length the operator gives zeros, and a cell goes on giving outputs.
    if not (kind and is_plain) or lengths is not None:
        return _LAYERS._rnn_dynamic_graph(cell, x, state, lengths, time_major, reverse, **named)

    def turned(x: Value) -> Value:
        return x if time_major else x.transpose([1, 0, 2])

    x = turned(x).flip(0) if reverse else turned(x)
    state = cell.get_initial_states(x, batch_dim_idx=1) if state is None else state
    start = [each.unsqueeze(0) for each in paddle.utils.flatten(state)]
    mode = f"RNN_{cell.activation.upper()}" if kind == "RNN" else kind
    how = 0.0, False, cell.input_size, cell.hidden_size, 1, mode, 0, True
    y, _, last = _C_ops.rnn(x, start, tensors, None, paddle.zeros([1], "uint8"), *how)
    last = tuple(each.squeeze(0) for each in last)
    return turned(y.flip(0) if reverse else y), last if kind == "LSTM" else last[0]
