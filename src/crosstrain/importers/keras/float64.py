"""Stand-ins for the parts of Keras and TensorFlow that work only in float32.

Their rounding would pass for a fault in a proof, or they would not run in float64 at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend as kernels
from keras.src.layers.preprocessing.image_preprocessing.base_image_preprocessing_layer import (
    BaseImagePreprocessingLayer,
)
from tensorflow.python.ops import gen_image_ops, gen_nn_ops, math_ops

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.importers.keras.patching import in_passes, patched, widening


def is_augmentation(layer: Any) -> bool:
    fixed = keras.layers.Resizing | keras.layers.CenterCrop
    return isinstance(layer, BaseImagePreprocessingLayer) and not isinstance(layer, fixed)


@contextmanager
def stand_ins() -> Iterator[None]:
    with (
        patched(BaseImagePreprocessingLayer, "__call__", _augment),
        in_passes(tf.raw_ops, "ImageProjectiveTransformV3", _warp),
        # cuDNN's kernels would hide a recurrent layer from a trace.
        patched(kernels.rnn, "cudnn_ok", lambda *_, **__: False),
        patched(kernels.ops.nn, "gelu", _gelu),
        patched(gen_nn_ops, "max_pool3d", partial(_pool3d, tf.nn.max_pool2d)),
        patched(gen_nn_ops, "avg_pool3d", partial(_pool3d, tf.nn.avg_pool2d)),
        patched(gen_image_ops, "scale_and_translate", _in_float32),
    ):
        yield


def _augment(_: Any, layer: Any, *given: Any, **named: Any) -> Value:
    with widening(is_augmentation(layer)):
        return super(BaseImagePreprocessingLayer, layer).__call__(*given, **named)


def _in_float32(real: Any, x: Value, *given: Any, **named: Any) -> Value:
    return math_ops.cast(real(math_ops.cast(x, tf.float32), *given, **named), x.dtype)


def _pool3d(pool2d: Any, real: Any, x: Value, *given: Any, **named: Any) -> Value:
    """Pool each slice and then the depth, in float64, since rounding would tip a ReLU or a tie."""
    own = _in_float32(real, x, *given, **named)
    options = dict(zip(("ksize", "strides", "padding", "data_format"), given, strict=False)) | named
    if not tf.executing_eagerly() or options.get("data_format") == "NCDHW":
        return own
    size, strides, padding = options["ksize"], options["strides"], options["padding"]
    slices = pool2d(tf.reshape(x, (-1, *x.shape[2:])), size[2:4], strides[2:4], padding)
    columns = tf.reshape(slices, (*x.shape[:2], -1, x.shape[4]))
    exact = tf.reshape(pool2d(columns, (size[1], 1), (strides[1], 1), padding), own.shape)
    if not np.allclose(exact, own, 1e-5, 1e-5 * np.abs(own).max(), equal_nan=True):
        raise CrosstrainError("its 3-D pool differs from TensorFlow's, so it is not carried")
    return exact


def _gelu(real: Any, x: Value, approximate: bool = True) -> Value:
    return real(x, True) if approximate else 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


def _warp(real: Any, images: Value, transforms: Value, **options: Any) -> Value:
    """Work out the places in float64. A pass holds that to the kernel, and takes its gradient."""
    wide = (math_ops.cast(each, tf.float64) for each in (images, tf.stop_gradient(transforms)))
    exact = math_ops.cast(_resampled(*wide, **options), images.dtype)
    if not tf.executing_eagerly():
        return tf.raw_ops.PreventGradient(input=exact)
    own = real(images=images, transforms=math_ops.cast(transforms, tf.float32), **options)
    # Rounding can move a place across the edge of a pixel, so a few may differ.
    if np.mean(np.abs(exact - own) > 1e-3 * np.abs(own).max()) > 0.01:
        raise CrosstrainError("its image transform differs from TensorFlow's, so it is not carried")
    return own + tf.stop_gradient(exact - own)


def _resampled(
    images: Value,
    transforms: Value,
    output_shape: Any,
    fill_value: float,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Value:
    count, height, width, channels = images.shape
    area = tf.get_static_value(output_shape, partial=False)
    area = (height, width) if area is None else tuple(area)
    rows, columns = np.indices(area, float).reshape(2, 1, -1)
    a, b, c, d, e, f, g, h = tf.split(transforms, 8, 1)
    depth, taps = g * columns + h * rows + 1, []
    places = (d * columns + e * rows + f) / depth, (a * columns + b * rows + c) / depth
    for place, length in zip(places, (height, width), strict=True):
        place = _folded(tf.broadcast_to(place, (count, rows.size)), length, fill_mode)
        if interpolation == "NEAREST":
            taps.append([(tf.sign(place) * tf.floor(tf.abs(place) + 0.5), tf.ones_like(place))])
        else:
            low = tf.floor(place)
            taps.append([(low, low + 1 - place), (low + 1, place - low)])
    pixels, terms = tf.reshape(images, (count, -1, channels)), []
    for (y, down), (x, across) in product(*taps):
        row, column = tf.clip_by_value(y, 0, height - 1), tf.clip_by_value(x, 0, width - 1)
        index = math_ops.cast(row, tf.int64) * width + math_ops.cast(column, tf.int64)
        read = tf.gather(pixels, index, batch_dims=1)
        if fill_mode == "CONSTANT":
            is_inside = tf.equal(y, row) & tf.equal(x, column)
            read = tf.where(
                is_inside[..., None], read, math_ops.cast(np.float64(fill_value), tf.float64)
            )
        terms.append(read * (down * across)[..., None])
    return tf.reshape(tf.add_n(terms), (count, *area, channels))


def _folded(place: Value, length: int, mode: str) -> Value:
    """Bring a place inside an axis, as TensorFlow's kernel does."""
    if mode == "REFLECT":
        turn = place % (2 * length)
        place = tf.where(turn < length, turn, 2 * length - 1 - turn)
    elif mode == "WRAP" and length > 1:
        turns = tf.floor(tf.abs(place) / (length - 1))
        past = tf.where(place > length - 1, place - length * turns, place)
        place = tf.where(place < 0, place + length * (turns + 1), past)
    return place if mode == "CONSTANT" else tf.clip_by_value(place, 0, length - 1)
