"""Random draws: each one's handler for a trace, and the same draw for the original in a proof."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras.src import backend as kernels

from crosstrain.backends.api import Value
from crosstrain.graph import draws
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import stateful
from crosstrain.importers.keras.patching import bound, in_passes
from crosstrain.importers.operators import Handler
from crosstrain.importers.original import Draws
from crosstrain.importers.tracer import Tracer


def _lengths(shape: Any) -> tuple[int, ...]:
    return tuple(map(int, shape))


def _mask_shape(x: Any, shape: Any) -> tuple[int, ...]:
    return _lengths(n or own for n, own in zip(shape or x.shape, x.shape, strict=True))


def _dropout(t: Tracer, x: Symbol, rate: float, shape: Any, *_: Any) -> Symbol:
    return stateful.dropout(t, x, rate, _mask_shape(x, shape))


def _own_dropout(draw: Draws, x: Value, rate: float, shape: Any, *_: Any) -> Value:
    if rate in (0, 1):
        return x * (1 - rate)
    return x * (draws.is_below(draw(_mask_shape(x, shape)), 1 - rate) / (1 - rate))


def _uniform(t: Tracer, shape: Any, low: Any, high: Any, dtype: Any, *_: Any) -> Symbol:
    drawn = t.draw(_lengths(shape))
    if "int" in str(dtype):
        return drawn % (high - low) + low
    return draws.as_uniform(drawn) * ((1 if high is None else high) - low) + low


def _own_uniform(draw: Draws, shape: Any, low: Any, high: Any, dtype: Any, *_: Any) -> Value:
    drawn = draw(_lengths(shape))
    if "int" in str(dtype):
        return tf.cast(drawn % (np.asarray(high) - np.asarray(low)) + np.asarray(low), dtype)
    return tf.constant(draws.as_uniform(drawn)) * ((1 if high is None else high) - low) + low


def _normal(t: Tracer, shape: Any, mean: Any, deviation: Any, *_: Any) -> Symbol:
    return t.normal(_lengths(shape)) * deviation + mean


def _own_normal(draw: Draws, shape: Any, mean: Any, deviation: Any, *_: Any) -> Value:
    return tf.constant(draw.normal(shape)) * deviation + mean


def _refused(*_: Any) -> Symbol:
    raise Unsupported("only uniform, normal and integer draws are carried")


class Draw(NamedTuple):
    owner: Any
    name: str
    traced: Handler
    own: Handler | None = None


DRAWS = (
    Draw(kernels.random, "dropout", _dropout, _own_dropout),
    Draw(tf.nn, "dropout", _dropout, _own_dropout),
    Draw(kernels.random, "uniform", _uniform, _own_uniform),
    Draw(kernels.random, "randint", _uniform, _own_uniform),
    Draw(tf.random, "uniform", _uniform, _own_uniform),
    Draw(kernels.random, "normal", _normal, _own_normal),
    Draw(tf.random, "normal", _normal, _own_normal),
    *(
        Draw(kernels.random, name, _refused)
        for name in ("beta", "binomial", "categorical", "gamma", "shuffle", "truncated_normal")
    ),
)


def repeating(*_: Any) -> Symbol:
    raise Unsupported("a number as its seed makes each call draw the same; give a SeedGenerator")


@contextmanager
def with_graph_draws(draw: Draws) -> Iterator[None]:
    def call(own: Handler, real: Any, *given: Any, **named: Any) -> Value:
        return own(draw, *bound(real, given, named).arguments.values())

    with ExitStack() as stack:
        for each in DRAWS:
            if each.own:
                stack.enter_context(in_passes(each.owner, each.name, partial(call, each.own)))
        yield
