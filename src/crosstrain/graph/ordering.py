"""Sorting, and running sums, products and extremes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from crosstrain.graph import functions, indexing, windows
from crosstrain.graph.high_level import operation
from crosstrain.graph.symbols import Symbol, Writer, idiom


@operation
def top_k(t: Writer, x: Symbol, count: int | None, axis: int, largest: bool) -> list[Symbol]:
    """Give the values in order, and their indices. Ties keep their order, and None sorts all."""
    keys = t.apply(
        "stop_gradient", t.move(t.cast(x, "int") if t.dtype(x) == "bool" else x, axis, -1)
    )
    with t.mixing(t.follows_batch(x, axis)):
        count = None if count == x.shape[axis] else count
        order = t.apply("arg_top_k", keys if largest else -keys, count=count)
    indices = t.move(order, -1, axis)
    return _with_values(t, x, indices, axis)


@idiom
def cumsum(
    t: Writer, x: Symbol, axis: int, exclusive: bool = False, reverse: bool = False
) -> Symbol:
    x, axis = t.cast(x, "int") if t.dtype(x) == "bool" else x, axis % x.ndim
    if reverse:
        return windows.flip(t, cumsum(t, windows.flip(t, x, axis), axis, exclusive), axis)
    with t.mixing(t.follows_batch(x, axis)):
        return t.apply("cumsum", shifted(t, x, axis, 1, 0) if exclusive else x, axis=axis)


@operation
def cumprod(t: Writer, x: Symbol, axis: int) -> Symbol:
    return _running(t, x, axis, lambda earlier, later: earlier * later)


@operation
def logcumsumexp(t: Writer, x: Symbol, axis: int) -> Symbol:
    return _running(t, x, axis, lambda *both: functions.logsumexp(t, t.stack(both, 0), [0], False))


@operation
def cummax(t: Writer, x: Symbol, axis: int) -> list[Symbol]:
    """Give the values and their indices. The last of equal values wins."""
    fixed = t.apply("stop_gradient", t.cast(x, "float"))
    largest = _running(t, fixed, axis, lambda *both: t.apply("maximum", *both))
    places = functions.along(t, np.arange(x.shape[axis]), x, axis)
    records = t.cast(t.where(fixed < largest, 0, places), "float")
    indices = t.cast(_running(t, records, axis, lambda *both: t.apply("maximum", *both)), "int")
    return _with_values(t, x, indices, axis)


def shifted(t: Writer, x: Symbol, axis: int, count: int, value: float) -> Symbol:
    """Move the values `count` places on, and fill the start."""
    widths = [(count, 0) if each == axis % x.ndim else (0, 0) for each in range(x.ndim)]
    return t.slice(windows.pad(t, x, widths, value=value), axis, slice(x.shape[axis]))


def _with_values(t: Writer, x: Symbol, indices: Symbol, axis: int) -> list[Symbol]:
    with t.tagging("inside"):
        return [indexing.take_along(t, x, indices, axis), indices]


def _running(t: Writer, x: Symbol, axis: int, join: Callable[..., Any]) -> Symbol:
    """Join spans that double in length, so that nothing is divided and a zero does no harm."""
    length = x.shape[t.own_axis(x, axis)]
    for span in (2**n for n in range(math.ceil(math.log2(length)))):
        done, later = t.split(x, axis, (span, length - span))
        x = t.concat([done, join(t.slice(x, axis, slice(length - span)), later)], axis)
    return x
