"""Paddle's random operators: as the graph's draws, and as kernels that hand those to a model."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.graph import draws, functions, ordering
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import stateful
from crosstrain.importers.operators import Handler
from crosstrain.importers.original import Draws
from crosstrain.importers.paddle.arguments import number, numbers
from crosstrain.importers.tracer import Tracer

# Added to a uniform value, it keeps both logarithms of Gumbel's noise finite, in a float32 too.
_SMALLEST = 2.0**-40


def _dropout(t: Tracer, op: Any, x: Symbol, _: Any, rate: Any = None) -> Symbol:
    options = op.attrs()
    rate = float(np.float32(options["p"] if rate is None else number(rate)))
    y = x if options["is_test"] else stateful.dropout(t, x, rate)
    return y if options["mode"] == "upscale_in_train" else y * (1 - rate)


def _shape(op: Any, shape: Any) -> list[int]:
    if op.attrs()["seed"]:
        raise Unsupported("it has a seed of its own, so its draws repeat")
    return numbers(shape)


def _uniform(t: Tracer, shape: Any, low: float = 0.0, high: float = 1.0) -> Symbol:
    return draws.as_uniform(t.draw(shape)) * (high - low) + low


def _gaussian(t: Tracer, op: Any, shape: Any) -> Symbol:
    return t.normal(_shape(op, shape)) * op.attrs()["std"] + op.attrs()["mean"]


def _randint(t: Tracer, op: Any, shape: Any) -> Symbol:
    low, high = op.attrs()["low"], op.attrs()["high"]
    if high - low > 2**20:
        raise Unsupported("its range is too wide to be drawn evenly")
    return t.draw(numbers(shape)) % (high - low) + low


def _multinomial(t: Tracer, op: Any, weights: Symbol, count: Any) -> Symbol:
    if number(count) > 1 and not op.attrs()["replacement"]:
        raise Unsupported("it takes several samples without replacement")
    sums = ordering.cumsum(t, t.apply("stop_gradient", weights), -1)
    shares = _uniform(t, (*weights.shape[:-1], int(number(count))))
    marks = t.unsqueeze(shares * t.slice(sums, -1, slice(-1, None)), -1)
    passed = t.unsqueeze(t.slice(sums, -1, slice(-1)), -2) <= marks
    return t.cast(t.reduce("sum", passed, [-1], False), "int")


def _rrelu(t: Tracer, op: Any, x: Symbol) -> Symbol:
    low, high = op.attrs()["lower"], op.attrs()["upper"]
    slope = (low + high) / 2 if op.attrs()["is_test"] else _uniform(t, x.shape, low, high)
    return t.where(x < 0, x * slope, x)


def _gumbel_softmax(t: Tracer, op: Any, x: Symbol) -> Symbol:
    options = op.attrs()
    noise = t.apply("log", -t.apply("log", _uniform(t, x.shape) + _SMALLEST))
    scores = t.move((x - noise) / options["temperature"], options["axis"], -1)
    y = functions.softmax(t, scores, -1)
    if options["hard"]:
        chosen = functions.one_hot(t, functions.argmax(t, y, -1), y.shape[-1])
        y = y - t.apply("stop_gradient", y) + chosen
    return t.move(y, -1, options["axis"])


RANDOM: dict[str, Handler] = {
    "dropout": _dropout,
    "uniform": lambda t, op, shape, *ends: _uniform(t, _shape(op, shape), *map(number, ends)),
    "gaussian": _gaussian,
    "bernoulli": lambda t, _, chances: t.cast(_uniform(t, chances.shape) < chances, "float"),
    "randint": _randint,
    "randperm": lambda t, op: ordering.top_k(t, t.draw([op.attrs()["n"]]), None, 0, False)[1],
    "multinomial": _multinomial,
    "rrelu": _rrelu,
    "gumbel_softmax": _gumbel_softmax,
}


def with_graph_draws(draw: Draws) -> AbstractContextManager[object]:
    """Hand the model its graph's draws."""

    def dropout(x: Value, _: Any, rate: float, is_test: bool, mode: str, *__: Any) -> Value:
        scales_up, rate = mode == "upscale_in_train", float(np.float32(rate))
        if is_test or rate in (0, 1):
            return x * (1.0 if is_test and scales_up else 1 - rate)
        kept = draws.is_below(draw(tuple(x.shape)), 1 - rate)
        return x * paddle.to_tensor(kept / (1 - rate if scales_up else 1.0))

    def uniform(shape: Any, dtype: Any, low: float, high: float, *_: Any, **__: Any) -> Value:
        return paddle.to_tensor(draw.uniform(shape, low, high), dtype)

    def gaussian(
        shape: Any, mean: float, std: float, _: int, dtype: Any, *__: Any, **___: Any
    ) -> Value:
        return paddle.to_tensor(draw.normal(shape) * std + mean, dtype)

    def randint(low: int, high: int, shape: Any, dtype: Any, *_: Any) -> Value:
        return paddle.to_tensor(draw(tuple(map(int, shape))) % (high - low) + low, dtype)

    def multinomial(weights: Value, count: int, *_: Any, **__: Any) -> Value:
        sums = weights.numpy().cumsum(-1)
        marks = draw.uniform((*sums.shape[:-1], count), 0, 1) * sums[..., -1:]
        return paddle.to_tensor((sums[..., None, :-1] <= marks[..., None]).sum(-1))

    def rrelu(x: Value, low: float, high: float, is_test: bool) -> Value:
        slope = (low + high) / 2 if is_test else uniform(x.shape, x.dtype, low, high)
        return paddle.where(x < 0, x * slope, x)

    def gumbel_softmax(x: Value, temperature: float, is_hard: bool, axis: int) -> Value:
        noise = (-(uniform(x.shape, x.dtype, 0, 1) + _SMALLEST).log()).log()
        y = paddle.nn.functional.softmax((x - noise) / temperature, axis)
        chosen = paddle.zeros_like(y).put_along_axis(y.argmax(axis, True), 1.0, axis)
        return y - y.detach() + chosen if is_hard else y

    return patch.multiple(
        _C_ops,
        dropout=dropout,
        uniform=uniform,
        gaussian=gaussian,
        uniform_inplace_=lambda x, *given: paddle.assign(uniform(x.shape, x.dtype, *given), x),
        gaussian_inplace_=lambda x, *given: paddle.assign(gaussian(x.shape, *given, x.dtype), x),
        bernoulli=lambda x: (uniform(x.shape, x.dtype, 0, 1) < x).astype(x.dtype),
        randint=randint,
        randperm=lambda n, dtype, *_, **__: paddle.to_tensor(
            draw((n,)).argsort(kind="stable"), dtype
        ),
        multinomial=multinomial,
        rrelu=rrelu,
        gumbel_softmax=gumbel_softmax,
    )
