"""Keras's losses, and some that people write. `smooth_` marks one that zeros make singular."""

from types import SimpleNamespace

import keras
import tensorflow as tf
from keras import losses, ops

WEIGHT = tf.constant([0.5, 1.0, 2.0, 3.0])


def model():
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(4)])


def dice(y, labels):
    chances, wanted = tf.nn.softmax(y), tf.one_hot(labels, 4)
    overlap = tf.reduce_sum(chances * wanted * WEIGHT, axis=0)
    return 1 - tf.reduce_mean((2 * overlap + 1) / (tf.reduce_sum(chances + wanted, axis=0) + 1))


def masked(y, labels):
    each = losses.sparse_categorical_crossentropy(labels, y, from_logits=True)
    mask = tf.cast(labels != 0, tf.float32)
    return tf.reduce_sum(each * mask) / tf.reduce_sum(mask)


def contrast(y, values):
    alike = ops.matmul(ops.normalize(y), ops.transpose(ops.normalize(values))) / 0.1
    pairs = ops.arange(ops.shape(y)[0])
    return ops.mean(losses.sparse_categorical_crossentropy(pairs, alike, from_logits=True))


def accuracies(y, labels):
    top = keras.metrics.sparse_top_k_categorical_accuracy(labels, y, 2)
    return ops.mean(y) + ops.mean(keras.metrics.sparse_categorical_accuracy(labels, y) + top)


def likeness(y, values):
    a, b = (tf.tile(tf.reshape(tf.sigmoid(e), (-1, 2, 2, 1)), (1, 6, 6, 1)) for e in (y, values))
    return -tf.reduce_mean(tf.image.ssim(a, b, 1.0) + tf.image.psnr(a, b, 1.0))


def curves(y, values):
    angles = tf.atan(y) + tf.asin(tf.tanh(y) / 2) + 2 * tf.acos(tf.tanh(y) / 3)
    return tf.reduce_mean(angles + tf.sinh(y) + tf.cosh(y) + tf.tan(y / 9) * tf.math.ceil(values))


def bands(y):
    square = tf.reshape(tf.concat([y, y, y[:, :1]], 1), (-1, 3, 3))
    return tf.reduce_sum(tf.linalg.band_part(square, -1, 0) + 2 * tf.linalg.band_part(square, 0, 1))


LOSSES = SimpleNamespace(
    likeness=likeness,
    curves=curves,
    bands=bands,
    products=lambda y, bits: tf.reduce_mean(tf.reduce_prod(y + bits, 1)),
    hardest=lambda y, values: tf.reduce_mean(tf.math.top_k((y - values) ** 2, 2).values),
    gaps=lambda y, bits: tf.reduce_mean(
        tf.math.multiply_no_nan(y + tf.math.log(bits), bits)
        + y * tf.cast(ops.isinf(1 / bits), y.dtype)
    ),
    sparse=lambda y, labels: losses.SparseCategoricalCrossentropy(True)(labels, y),
    ignoring=lambda y, padded: losses.SparseCategoricalCrossentropy(True, -100)(padded, y),
    of_chances=lambda y, labels: losses.SparseCategoricalCrossentropy()(labels, ops.softmax(y) * 1),
    categorical=lambda y, chances: losses.CategoricalCrossentropy(True, 0.1)(chances, y),
    focal=lambda y, chances: losses.CategoricalFocalCrossentropy(from_logits=True)(chances, y),
    generalised=lambda y, labels: losses.CategoricalGeneralizedCrossEntropy()(
        labels, ops.softmax(y)
    ),
    binary=lambda y, bits: (
        losses.BinaryCrossentropy(True)(bits, y) + losses.BinaryCrossentropy()(bits, ops.sigmoid(y))
    ),
    binary_focal=lambda y, bits: losses.BinaryFocalCrossentropy(True, from_logits=True)(bits, y),
    errors=lambda y, values: (
        losses.MeanSquaredError()(values, y)
        + losses.MeanAbsoluteError("sum")(values, y)
        + losses.MeanAbsolutePercentageError()(values, y)
        + losses.MeanSquaredLogarithmicError()(values, y)
    ),
    robust=lambda y, values: losses.Huber(1.5)(values, y) + losses.LogCosh()(values, y),
    similarity=lambda y, values: losses.CosineSimilarity()(values, y),
    hinges=lambda y, bits: losses.Hinge()(bits, y) + losses.SquaredHinge()(bits, y),
    categorical_hinge=lambda y, bits: losses.CategoricalHinge()(bits, y),
    divergence=lambda y, chances: losses.KLDivergence()(chances, ops.softmax(y)),
    poisson=lambda y, counts: losses.Poisson()(counts, ops.exp(y)),
    sample_weights=lambda y, values, signs: losses.MeanSquaredError()(values, y, signs + 2),
    masked=masked,
    accuracies=accuracies,
    reduces_dice=dice,
    reduces_own_dice=lambda y, bits: (
        losses.Dice()(bits, ops.sigmoid(y)) + losses.Tversky()(bits, ops.sigmoid(y))
    ),
    smooth_mixes_circle=lambda y, labels: losses.Circle()(labels, ops.normalize(y)),
    smooth_mixes_contrast=contrast,
)
