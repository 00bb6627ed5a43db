"""The operations that depend on the mode: batch norm, dropout, and attention with dropout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.functions import affine_of, along, matmul
from crosstrain.graph.symbols import Symbol, compact, idiom
from crosstrain.importers.tracer import Tracer


@idiom
def batch_norm(
    t: Tracer,
    x: Symbol,
    affine: tuple[Any, Any],
    statistics: tuple[Any, Any],
    axis: int,
    epsilon: float,
    momentum: float | None,
    unbiased: bool = False,
) -> Symbol:
    """`momentum` is the share of a statistic that stays, or None if it uses the stored ones."""
    is_stored = all(map(t.is_stored, statistics))
    if momentum is not None and not (t.training and is_stored):
        return _on_the_batch(t, x, affine, statistics, axis, epsilon, momentum, unbiased)
    options = {"axis": t.own_axis(x, axis), "epsilon": epsilon}
    # A module that is called twice moves its statistics twice.
    stored = map(t.latest, statistics) if is_stored else statistics
    inputs = (x, *affine_of(*affine, x.shape[axis]), *stored)
    if momentum is None:
        return t.apply("batch_norm", *inputs, **options)
    y, *new = t.apply(
        "batch_norm_training", *inputs, **options, momentum=momentum, unbiased=unbiased
    )
    for old, own in zip(statistics, new, strict=True):
        t.update(old, own)
    return y


def _on_the_batch(
    t: Tracer,
    x: Symbol,
    affine: tuple[Any, Any],
    statistics: tuple[Any, Any],
    axis: int,
    epsilon: float,
    momentum: float,
    unbiased: bool,
) -> Symbol:
    """A norm that takes the batch's statistics in evaluation too."""
    axes = [each for each in range(x.ndim) if each != axis % x.ndim]
    mean, count = t.reduce("mean", x, axes, True), t.count(x, axes)
    variance = t.reduce("mean", (x - mean) * (x - mean), axes, True)
    seen = mean, variance * (count / (count - 1)) if unbiased else variance
    for old, new in zip(statistics, seen, strict=True):
        if isinstance(old, Symbol):
            t.carry(old, t.latest(old) * momentum + t.reshape(new, old.shape) * (1 - momentum))
    weight, bias = (along(t, each, x, axis) for each in affine_of(*affine, x.shape[axis]))
    return (x - mean) * t.apply("rsqrt", variance + epsilon) * weight + bias


@idiom
def dropout(t: Tracer, x: Symbol, rate: float, shape: Sequence[int] | None = None) -> Symbol:
    """`shape` is the mask's, where values are dropped together."""
    if rate in (0, 1):
        return x * 0.0 if rate else x
    kept = draws.is_below(t.draw(shape or x.shape), 1 - rate)
    return t.apply("dropout", x, kept, rate=rate)


@idiom
def attention(t: Tracer, qkv: Sequence[Any], bias: Any, scale: float, rate: float) -> Symbol:
    """`bias` is added to the scores or, if it is of booleans, says which keys are seen."""
    (query, key, value), is_causal = qkv, False
    if bias is not None and t.dtype(bias) == "bool":
        is_causal = not isinstance(bias, Symbol) and np.array_equal(
            compact(bias).squeeze(), np.tri(query.shape[-2], key.shape[-2], dtype=bool)
        )
        if is_causal and not rate:
            return t.apply("attention", *qkv, scale=scale, causal=True)
        if is_causal:
            # As a constant, it would put a square of numbers into the graph's file for each layer.
            down, across = (t.apply("arange", length=each.shape[-2]) for each in (query, key))
            bias = t.unsqueeze(down, 1) >= across
        bias = t.where(bias, 0.0, -math.inf)
    if not rate:
        y = t.apply("attention", *qkv, *([] if bias is None else [bias]), scale=scale)
        return y if bias is None else t.tagged("masked", y)
    scores = matmul(t, query, key, transpose_b=True) * scale
    shares = t.apply("softmax", scores if bias is None else scores + bias)
    if bias is not None and not is_causal:
        t.tagged("masked", shares)
    return matmul(t, dropout(t, shares, rate), value)
