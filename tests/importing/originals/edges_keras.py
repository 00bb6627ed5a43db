"""TensorFlow's operations at zeros, ties, negative numbers and extremes."""

import keras
import numpy as np
import tensorflow as tf
from edges import LARGE, POINTS, write
from keras import ops


def whole(x, dtype="int64"):
    return tf.cast(x, dtype)


FORMS = {
    "tensor exponent": lambda x: x[:, :6] ** tf.constant([2, 3, 1, 2, 0.5, -1], x.dtype),
    "learnt exponent": lambda x: x[:, :5] ** straight(x[:, 5:6]),
    "exponent's gradient": lambda x: tf.constant([-2, 0, 2], x.dtype) ** straight(x[:, 5:]),
    "abs": tf.abs,
    "log1p": lambda x: tf.math.log1p(x * 1e-9) * 1e9,
    "softplus": lambda x: tf.math.log(tf.nn.softplus(x * 10)),
    "elu": lambda x: tf.nn.elu(x),
    "selu": tf.nn.selu,
    "kinks": lambda x: tf.nn.leaky_relu(x, 0.25) + tf.nn.relu6(x * 2) + ops.clip(x, 0, 2),
    "maximum": lambda x: tf.maximum(x, 0) + 2 * tf.minimum(3 + 0 * x, x),
    "largest": lambda x: tf.reduce_max(x, 1),
    "floor": lambda x: tf.floor(x * 0.7) + tf.cast(whole(x * 0.7), x.dtype),
    "narrow integers": lambda x: tf.cast(whole(x), "uint8") * 3,
    "overflow": lambda x: whole(x, "int32") * 2**30 < 0,
    "summed integers": lambda x: tf.reduce_sum(whole(x) + LARGE, 1) - 8 * LARGE,
    "index from the end": lambda x: ops.take(tf.range(4, dtype=x.dtype), whole(x), axis=0),
}


def straight(x):
    """It stays a whole number when the proof perturbs it, and has a gradient."""
    return tf.floor(x) + (x - tf.stop_gradient(x))


class Edges(keras.Layer):
    def build(self, _):
        self.shifts = self.add_weight((len(FORMS), len(POINTS)), "zeros", name="shifts")

    def each(self, x):
        for (name, form), shift in zip(FORMS.items(), tf.unstack(self.shifts.value), strict=True):
            yield name, tf.cast(tf.reshape(form(x + shift), (x.shape[0], -1)), x.dtype)

    def call(self, x):
        return tf.concat([y for _, y in self.each(x)], 1)


if __name__ == "__main__":
    model, points = Edges(), tf.constant(POINTS[None])
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(model(points))
    gradients = np.asarray(tape.gradient(total, model.shifts.value))
    write({n: y[0] for n, y in model.each(points)}, dict(zip(FORMS, gradients, strict=True)))
