"""PyTorch's recurrent layers, with packed sequences.

A packed sequence's length depends on the data. So a trace keeps it padded, beside its lengths.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.utils import rnn

from crosstrain.graph import recurrent
from crosstrain.graph.operations import Shape
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import stateful
from crosstrain.importers.operators import Handler
from crosstrain.importers.original import Draws
from crosstrain.importers.tracer import Tracer


@dataclass(frozen=True, eq=False)
class _WithLengths(Symbol):
    lengths: Any = None


def _layers(kind: str, activation: str, t: Tracer, _: Any, x: Any, first: Any, *rest: Any) -> Any:
    tensors, has_biases, count, rate, training, is_both_ways, is_batch_first = rest
    directions = 1 + is_both_ways
    size = len(tensors) // (count * directions)
    own = (tensors[start : start + size] for start in range(0, len(tensors), size))
    flat = [recurrent.Weights(*e if has_biases else (*e[:2], None, None, *e[2:])) for e in own]
    weights = [flat[start : start + directions] for start in range(0, len(flat), directions)]

    def between(y: Symbol) -> Symbol:
        # PyTorch draws with the steps first.
        return t.move(stateful.dropout(t, t.move(y, 1, 0), rate), 0, 1) if training and rate else y

    steps, states = (
        recurrent.Steps(getattr(x, "lengths", None)),
        first if kind == "lstm" else [first],
    )
    x = x if is_batch_first else t.move(x, 0, 1)
    y, *last = recurrent.stacked(t, kind, x, weights, states, steps, between, activation=activation)
    return [y if is_batch_first else t.move(y, 1, 0), *last]


OPERATORS: dict[str, Handler] = {
    "lstm.input": partial(_layers, "lstm", "tanh"),
    "gru.input": partial(_layers, "gru", "tanh"),
    "rnn_tanh.input": partial(_layers, "rnn", "tanh"),
    "rnn_relu.input": partial(_layers, "rnn", "relu"),
    "with_lengths": lambda t, _, x, lengths: _WithLengths(t, t.lift(x).name, lengths=lengths),
}


@torch.library.custom_op("crosstrain::with_lengths", mutates_args=())
def _with_lengths(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return x.clone()


_with_lengths.register_fake(lambda x, _: torch.empty_like(x))


@dataclass(frozen=True)
class Padded:
    """Stands for a packed sequence, with the batch first."""

    values: Any
    lengths: Any

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a packed sequence's `{name}`; pad the sequence first")

    def unpacked(self, batch_first: bool, padding: float, length: int | None) -> tuple[Any, Any]:
        x = self.values
        x = torch.nn.functional.pad(x, (0, 0, 0, length - x.shape[1])) if length else x
        x = x.where((torch.arange(x.shape[1]) < self.lengths[:, None])[..., None], padding)
        return x if batch_first else x.transpose(0, 1), self.lengths


# These two run with the globals of PyTorch's module.


def _pack(input: Any, lengths: Any, batch_first: bool, enforce_sorted: bool) -> Any:
    from crosstrain.importers.torch.recurrent import Padded

    return Padded(input if batch_first else input.transpose(0, 1), torch.as_tensor(lengths).long())


def _unpack(sequence: Any, batch_first: bool, padding_value: float, total_length: Any) -> Any:
    return sequence.unpacked(batch_first, padding_value, total_length)


@contextmanager
def padding_packed_sequences() -> Iterator[None]:
    def forward(layer: Any, real: Any, input: Any, hx: Any = None) -> Any:
        if not isinstance(input, Padded):
            return real(layer, input, hx)
        order = (0, 1, 2) if layer.batch_first else (1, 0, 2)
        y, last = real(layer, _with_lengths(input.values.permute(order), input.lengths), hx)
        return Padded(y.permute(order), input.lengths), last

    with ExitStack() as stack:
        # The code is replaced, since the user's modules have imported the functions themselves.
        for function, own in (
            (rnn.pack_padded_sequence, _pack),
            (rnn.pad_packed_sequence, _unpack),
        ):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = own.__code__
        for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            stack.enter_context(patch.object(kind, "forward", partialmethod(forward, kind.forward)))
        yield


@dataclass
class PackedDraws(Draws):
    """Draws for a padded sequence, packed while a layer works on a packed one."""

    packed: Any = None

    def __call__(self, shape: Shape) -> np.ndarray:
        if self.packed is None:
            return super().__call__(shape)
        sizes, order = self.packed.batch_sizes.numpy(), self.packed.sorted_indices
        padded = super().__call__((len(sizes), sizes[0], shape[1]))
        ordered = padded if order is None else padded[:, order.numpy()]
        return ordered[np.arange(sizes[0]) < sizes[:, None]]

    @contextmanager
    def following(self, model: Any) -> Iterator[None]:
        def note(_: Any, given: Any) -> None:
            self.packed = given[0] if given and isinstance(given[0], rnn.PackedSequence) else None

        with ExitStack() as stack:
            for layer in (each for each in model.modules() if isinstance(each, torch.nn.RNNBase)):
                stack.enter_context(layer.register_forward_pre_hook(note))
                stack.enter_context(layer.register_forward_hook(lambda own, *_: note(own, ())))
            yield
