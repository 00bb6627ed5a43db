"""Let a float64 proof run the kernels that fail in float64, or on an input without a gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value


def _on_learning_input(kernel: Callable[..., Value], x: Value, *given: Any, **named: Any) -> Value:
    if paddle.in_dynamic_mode() and x.stop_gradient:
        x = x.detach()
        x.stop_gradient = False
    return kernel(x, *given, **named)


@contextmanager
def in_any_precision() -> Iterator[None]:
    likelihood, set_item = _C_ops.nll_loss, paddle.Tensor.__setitem__

    def log_loss(x: Value, y: Value, epsilon: float) -> Value:
        return -(y * (x + epsilon).log() + (1 - y) * (1 - x + epsilon).log())

    def nll_loss(x: Value, labels: Value, weight: Value, *options: Any) -> Value:
        return likelihood(x, labels, None if weight is None else weight.astype(x.dtype), *options)

    def set_at(x: Value, index: Any, value: Any) -> None:
        """At a tensor's indices, Paddle gives a float64 value uninitialised memory as gradient."""
        parts = index if isinstance(index, tuple) else (index,)
        is_sliced = all(isinstance(e, int | slice) or e is None or e is ... for e in parts)
        if not is_sliced and isinstance(value, paddle.Tensor) and not value.stop_gradient:
            places = paddle.arange(x.size).reshape(x.shape)[index]
            rows = value.astype(x.dtype).broadcast_to(places.shape).flatten()
            index, value = ..., x.flatten().index_put((places.flatten(),), rows).reshape(x.shape)
        set_item(x, index, value)

    # Their backward passes write to their input's gradient, even where there is none.
    names = ("grid_sample", "instance_norm", "hsigmoid_loss")
    guarded: dict[str, Any] = {
        name: partial(_on_learning_input, getattr(_C_ops, name)) for name in names
    }
    with (
        patch.multiple(_C_ops, log_loss=log_loss, nll_loss=nll_loss, **guarded),
        patch.object(paddle.Tensor, "__setitem__", set_at),
    ):
        yield
