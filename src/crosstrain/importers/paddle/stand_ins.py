"""What a trace takes in place of the parts of Paddle that work only eagerly.

The proof runs Paddle's own, so it holds each of these to what it stands in for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import paddle
from paddle import _C_ops
from paddle.jit.dy2static import convert_call_func
from paddle.nn import functional

from crosstrain.backends.api import Value
from crosstrain.importers.paddle.recurrent import without_loops

_IN_PLACE = """
    add subtract multiply divide scale clip lerp pow sqrt exp abs tanh sigmoid masked_fill scatter
    index_add index_put index_fill put_along_axis
"""
_FILLS: dict[str, Callable[..., Value]] = {
    "copy_": lambda x, other, *_, **__: paddle.assign(other).astype(x.dtype),
    "set_value": lambda x, value: paddle.assign(value).astype(x.dtype).detach(),
    "fill_diagonal_": lambda x, value: paddle.where(
        paddle.eye(*x.shape) > 0, paddle.full_like(x, value), x
    ),
    "zero_": paddle.zeros_like,
    "fill_": lambda x, value: paddle.full_like(x, value),
    "uniform_": lambda x, min=0.0, max=1.0, seed=0: paddle.uniform(
        x.shape, x.dtype, min, max, seed
    ),
    "normal_": lambda x, mean=0.0, std=1.0: paddle.tensor.random.gaussian(
        x.shape, mean, std, 0, x.dtype
    ),
}


def _in_place(function: Callable[..., Value]) -> Callable[..., Value]:
    """In a program, Paddle's own would leave the tensor as it was."""
    return lambda x, *given, **named: paddle.assign(function(x, *given, **named), x)


def _view(x: Value, *shape: Any) -> Value:
    return x.reshape(list(shape) if isinstance(shape[0], int) else shape[0])


def _with_index(find: Callable[..., Value]) -> Callable[..., tuple[Value, Value]]:
    def extreme(x: Value, axis: int, keep: bool, _: bool) -> tuple[Value, Value]:
        values = paddle.take_along_axis(x, index := find(x, axis, True), axis)
        return (values, index) if keep else (values.squeeze(axis), index.squeeze(axis))

    return extreme


def _multi_label_margin(
    input: Value, label: Value, reduction: str = "mean", name: str | None = None
) -> Value:
    is_listed = (label >= 0).astype(input.dtype).cumprod(1)
    targets = functional.one_hot(label.clip(min=0), input.shape[1]).astype(input.dtype)
    counts = (targets * is_listed.unsqueeze(2)).sum(1)
    margins = 1 - input.unsqueeze(2) + input.unsqueeze(1)
    weights = counts.unsqueeze(2) * (counts == 0).astype(input.dtype).unsqueeze(1)
    each = (paddle.maximum(margins, paddle.zeros_like(margins)) * weights).sum([1, 2])
    each = each / input.shape[1]
    return each if reduction == "none" else getattr(each, reduction)()


def _adaptive_softmax(
    input: Value,
    label: Value,
    head_weight: Value,
    tail_weights: Any,
    cutoffs: list[int],
    head_bias: Value = None,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Every example goes through every cluster, since a graph's shapes are fixed."""
    head = functional.log_softmax(functional.linear(input, head_weight, head_bias))
    logs = [head[:, : cutoffs[0]]]
    for place, (first, second) in enumerate(tail_weights, cutoffs[0]):
        scores = functional.linear(functional.linear(input, first), second)
        logs.append(functional.log_softmax(scores) + head[:, place : place + 1])
    picked = paddle.concat(logs, 1).take_along_axis(label.unsqueeze(1), 1).squeeze(1)
    return picked, -picked.mean()


@contextmanager
def standing_in() -> Iterator[None]:
    methods = {f"{name}_": getattr(paddle, name) for name in _IN_PLACE.split()} | _FILLS
    replaced: dict[Any, dict[str, Callable[..., Any]]] = {
        paddle.pir.Value: {name: _in_place(each) for name, each in methods.items()}
        | {"view": _view},
        _C_ops: {
            "max_with_index": _with_index(paddle.argmax),
            "min_with_index": _with_index(paddle.argmin),
        },
        functional: {
            "multi_label_margin_loss": _multi_label_margin,
            "adaptive_log_softmax_with_loss": _adaptive_softmax,
        },
        # Paddle's form of `zip` lacks `strict`.
        convert_call_func: {"convert_zip": lambda *xs, **named: zip(*xs, **named)},  # noqa: B905
        # Some functions list only float32 for a program, though their kernels take float64.
        paddle.base.data_feeder: {"check_dtype": lambda *_, **__: None},
    }
    with ExitStack() as stack:
        stack.enter_context(without_loops())
        for owner, functions in replaced.items():
            for name, each in functions.items():
                stack.enter_context(
                    patch.object(owner, name, paddle.jit.not_to_static(each), create=True)
                )
        yield
