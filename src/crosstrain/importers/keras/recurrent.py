"""Keep Keras's LSTM, GRU and SimpleRNN whole. A loop over any other cell is unrolled."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Value
from crosstrain.graph import recurrent, windows
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.tracer import Tracer

_KINDS = {
    keras.layers.LSTMCell: "lstm",
    keras.layers.GRUCell: "gru",
    keras.layers.SimpleRNNCell: "rnn",
}
_ACTIVATIONS = {getattr(keras.activations, name): name for name in ("tanh", "relu", "sigmoid")}


def inner_loop(
    whole: Callable[..., Any],
    real: Any,
    layer: Any,
    sequences: Value,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> Any:
    """Stand in for `RNN.inner_loop`. `whole` notes a composite, as `TraceRecord.whole` does."""
    cell, state = layer.cell, tf.nest.flatten(initial_state)
    if not _is_plain(layer, training) or tf.nest.is_nested(mask):
        return real(layer, sequences, initial_state, mask, training)
    if training and 0 < cell.dropout < 1:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    shapes = [state[0].shape, (*sequences.shape[:2], cell.units), *(x.shape for x in state)]
    arguments = layer, sequences, state, mask, cell.kernel, cell.recurrent_kernel, cell.bias
    last, outputs, *state = whole(
        _KINDS[type(cell)], _layer, arguments, lambda: [tf.zeros(e, tf.float64) for e in shapes]
    )
    return last, outputs, state


def _is_plain(layer: Any, training: bool) -> bool:
    cell, sigmoid = layer.cell, keras.activations.sigmoid
    if type(cell) not in _KINDS or layer.unroll or cell.activity_regularizer:
        return False
    # The first implementation drops other inputs for each gate.
    is_by_gate = cell.dropout and getattr(cell, "implementation", 2) == 1
    return (
        cell.activation in _ACTIVATIONS
        and getattr(cell, "recurrent_activation", sigmoid) is sigmoid
        and not (training and (cell.recurrent_dropout or is_by_gate))
    )


def _layer(t: Tracer, layer: Any, x: Any, state: Any, mask: Any, *tensors: Any) -> list[Symbol]:
    """Give the last output, all outputs in the order in which they were made, and the state."""
    cell, kind, is_backward = layer.cell, _KINDS[type(layer.cell)], layer.go_backwards
    options: dict[str, Any] = {"activation": _ACTIVATIONS[cell.activation], "reverse": is_backward}
    if kind == "gru":
        options["reset_after"] = cell.reset_after
        tensors = tuple(None if e is None else _reset_first(t, e) for e in tensors)
    *kernels, bias = tensors
    biases = t.unbind(bias, 0) if bias is not None and bias.ndim == 2 else [bias]
    weights = recurrent.Weights(t.move(kernels[0], 0, 1), t.move(kernels[1], 0, 1), *biases)
    state = [each if isinstance(each, Symbol) or np.any(each) else None for each in state]
    repeats = mask is not None and not layer.zero_output_for_mask
    # A repeated output starts as zeros, so it is the state only if that does too.
    ends_in_state = mask is None or (repeats and state[0] is None)
    steps = recurrent.Steps(
        mask=None if mask is None else t.reshape(mask, x.shape[:2]),
        repeats_output=repeats and (layer.return_sequences or not ends_in_state),
    )
    y, *state = recurrent.layer(t, kind, x, weights, state, steps, **options)
    last = state[0] if ends_in_state else t.select(y, 1, 0 if is_backward else -1)
    return [last, windows.flip(t, y, [1]) if is_backward else y, *state]


def _reset_first(t: Tracer, x: Symbol) -> Symbol:
    """Keras's GRU has the update gate first."""
    update, reset, candidate = t.split(x, -1, [x.shape[-1] // 3] * 3)
    return t.concat([reset, update, candidate], -1)
