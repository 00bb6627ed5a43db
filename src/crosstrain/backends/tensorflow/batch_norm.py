"""Batch norm over all parts of a batch, on all workers, with its gradient written out."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.models.nodes import BatchNorm


def normalise(
    node: BatchNorm, weight: Value, bias: Value, parts: list[Value], nows: list[Pass], peers: Peers
) -> tuple[list[Value], Value, Value]:
    """Returns the parts, and the batch's mean and variance."""
    count = nows[0].total * math.prod(node.in_shape[:-1])

    def total(values: list[Value]) -> Value:
        return tf.add_n([_sums(x) * now.present for x, now in zip(values, nows, strict=True)])

    @tf.custom_gradient
    def forward(weight: Value, bias: Value, *parts: Value) -> tuple[Any, Callable[..., Any]]:
        mean = peers.sum([total(list(parts))])[0] / count
        centred = [tf.nn.bias_add(x, -mean) for x in parts]
        variance = peers.sum([total([tf.square(x) for x in centred])])[0] / count
        inverse = tf.math.rsqrt(variance + node.epsilon)
        scale = weight * inverse

        def backward(_mean: Value, _variance: Value, *dys: Value) -> list[Value]:
            d_bias = total(list(dys))
            d_weight = total([dy * x for dy, x in zip(dys, centred, strict=True)]) * inverse
            level, slope = peers.sum([d_bias, d_weight])
            dxs = []
            for dy, x, now in zip(dys, centred, nows, strict=True):
                # The row that stands in for an empty share must pass nothing back.
                pull = scale * (-now.present / count)
                dxs.append(dy * scale + tf.nn.bias_add(x * (pull * slope * inverse), pull * level))
            return [d_weight, d_bias, *dxs]

        return [mean, variance, *(tf.nn.bias_add(x * scale, bias) for x in centred)], backward

    mean, variance, *normalised = forward(weight, bias, *parts)
    return normalised, mean, variance


def _sums(x: Value) -> Value:
    # One axis at a time: over three at once the rounding error reaches 1e-4.
    while x.shape.rank > 1:
        x = tf.reduce_sum(x, 0)
    return x
