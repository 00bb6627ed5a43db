"""Convolutions as matrix products, for the shapes at which those beat oneDNN's own kernels.

Each function takes the kernel and returns the convolution, so that the parts of a batch share what
is done to the kernel. Inside, a map runs over width, height, examples and channels.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from crosstrain.backends import fourier, windows
from crosstrain.backends.forward import Value
from crosstrain.models.nodes import Conv

Convolve = Callable[[Value], Value]

_TURN = (2, 1, 0, 3)


def by_fourier(node: Conv, kernel: Value) -> Convolve:
    matrices, inputs, filters = fourier.transforms(node), node.in_shape[-1], node.out_shape[-1]
    columns, planes = len(matrices.across) // 2, len(matrices.kernel)
    by_rows = matrices.kernel.reshape(planes, node.size, node.size).swapaxes(1, 2)
    kernel = tf.reshape(_times(by_rows.reshape(planes, -1), kernel), (planes, inputs, filters))

    def convolve(x: Value) -> Value:
        x = tf.transpose(x, _TURN)
        seen = _times(matrices.down, _times(matrices.across, x), columns)
        y = tf.matmul(tf.reshape(seen, (planes, -1, inputs)), kernel)
        y = _times(matrices.back_across, _times(matrices.back_down, y, columns))
        # A window of zeros must give exactly zero, or rounding would open a ReLU after it.
        sizes = tf.reshape(tf.abs(tf.stop_gradient(x)), (-1, inputs)) @ tf.ones(
            (inputs, 1), x.dtype
        )
        sizes = _times(matrices.reach_down, _times(matrices.reach_across, sizes), node.out_shape[1])
        alive = tf.reshape(tf.sign(sizes), (-1, 1))
        y = tf.grad_pass_through(lambda y: y * alive)(tf.reshape(y, (-1, filters)))
        return _as_images(node, y)

    return convolve


def by_taps(node: Conv, kernel: Value) -> Convolve:
    """One product a tap, over just the places where it is not on the padding."""
    inputs, filters, taps = node.in_shape[-1], node.out_shape[-1], node.size**2
    order = np.arange(taps).reshape(node.size, node.size).T.ravel()
    places = windows.sources(node).T[order]
    used, targets = np.nonzero(places != windows.NOWHERE)
    counts = np.bincount(used, minlength=taps).tolist()
    kernels = tf.split(tf.reshape(kernel, (-1, filters)), taps)

    def convolve(x: Value) -> Value:
        x = tf.reshape(tf.transpose(x, _TURN), (node.in_shape[0] * node.in_shape[1], -1))
        pieces = tf.split(_pick(x, places[used, targets]), counts)
        results = [
            tf.reshape(tf.reshape(piece, (-1, inputs)) @ weights, (count, -1))
            for piece, weights, count in zip(pieces, kernels, counts, strict=True)
            if count
        ]
        return _as_images(node, _add_up(tf.concat(results, 0), targets, places.shape[1]))

    return convolve


def _times(matrix: np.ndarray, x: Value, *stack: int) -> Value:
    turned = tf.constant(matrix.T, x.dtype)
    return tf.matmul(turned, tf.reshape(x, (*stack, matrix.shape[1], -1)), transpose_a=True)


def _as_images(node: Conv, y: Value) -> Value:
    height, width, filters = node.out_shape
    return tf.transpose(tf.reshape(y, (width, height, -1, filters)), _TURN)


# Each of these two is the other's gradient. TensorFlow's own are sparse, and masked.
def _pick(x: Value, index: np.ndarray) -> Value:
    @tf.custom_gradient
    def pick(x: Value) -> tuple[Value, Convolve]:
        return tf.gather(x, index), lambda dy: tf.math.unsorted_segment_sum(dy, index, x.shape[0])

    return pick(x)


def _add_up(x: Value, index: np.ndarray, among: int) -> Value:
    @tf.custom_gradient
    def add_up(x: Value) -> tuple[Value, Convolve]:
        return tf.math.unsorted_segment_sum(x, index, among), lambda dy: tf.gather(dy, index)

    return add_up(x)
