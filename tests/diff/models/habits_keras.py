"""Ports of the models in habits_paddle.py."""

import keras
import tensorflow as tf
from keras import layers, ops


class Between(layers.Layer):
    def __init__(self, function, name="between"):
        super().__init__(name=name)
        self.function = function

    def call(self, x):
        return self.function(x)


class Two(keras.Model):
    def __init__(self, *between, name_of_last="last"):
        super().__init__()
        self.first, self.last = layers.Dense(6, name="first"), layers.Dense(3, name=name_of_last)
        self.between = list(between) or [layers.Activation("tanh", name="between")]

    def call(self, x):
        x = self.first(x)
        for each in self.between:
            x = each(x)
        return self.last(x)


def branching(limit=0.0, factor=2.0):
    def between(x):
        if tf.reduce_mean(x) > limit:
            return x * factor
        return tf.tanh(x)

    return Two(Between(between))


def twice(is_shared):
    one = layers.Dense(6, name="one")
    other = one if is_shared else layers.Dense(6, name="other")
    return Two(layers.Activation("tanh"), one, layers.Activation("tanh"), other)


def drop_path(rate=0.25):
    return Two(layers.Dropout(rate, (None, 1), name="between"))


def noisy(deviation=0.1):
    return Two(Between(lambda x: x + keras.random.normal(x.shape, 0, deviation)))


def reversing(factor=-1.0):
    return Two(Between(tf.custom_gradient(lambda x: (tf.tanh(x), lambda g: g * factor))))


def not_clipping():
    return Two(Between(lambda x: ops.tanh(x / 100)))


def scaled_after():
    model = Two(Between(lambda x: ops.tanh(x * 3)))
    model.first = layers.Dense(6, use_bias=False)
    return model


def squaring():
    return Two(Between(lambda x: ops.sqrt(ops.square(x * 500) + 1) / 500))


def penalising(weight):
    return Two(layers.Activation("tanh"), layers.ActivityRegularization(l2=weight))


def compiled_otherwise():
    return Two(Between(lambda x: tf.tanh(x) if tf.executing_eagerly() else tf.sigmoid(x)))


def oddly_named(name):
    return Two(layers.Activation("relu", name=name), name_of_last=f"{name} too")


def Towers():
    numbers, ids = keras.Input((4,)), keras.Input((5,), dtype="int32")
    x = ops.tanh(layers.Dense(6)(numbers) * ops.mean(layers.Embedding(9, 6)(ids), 1))
    outputs = {"a": layers.Dense(3, "softmax")(x), "b": layers.Dense(3)(x)}
    return keras.Model([numbers, ids], outputs)


def Separable(padding=0):
    return keras.Sequential([
        keras.Input((7, 7, 4)),
        layers.SeparableConv2D(6, 3, depth_multiplier=2),
        layers.GroupNormalization(2),
        layers.Conv2D(6, 3, padding="same", groups=2),
        layers.PReLU(shared_axes=(1, 2)),
        layers.Conv2DTranspose(2, 2 + padding, 2, "same", name="grow"),
    ])  # fmt: skip


def Causal():
    conv = layers.Conv1D(4, 3, padding="causal", activation="relu")
    norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    return keras.Sequential([keras.Input((10, 4)), conv, layers.Flatten(), norm, layers.Dense(2)])


class Subclassed(keras.Model):
    """`Towers`, which takes its inputs as one list."""

    def __init__(self):
        super().__init__()
        self.towers = Towers()

    def call(self, inputs, training=None):
        return self.towers(inputs)


def saved(file):
    keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(3)]).save(file)
    return keras.saving.load_model(file)


def summing():
    """TensorFlow sums a depthwise kernel's gradient in the layer's own type."""
    return keras.Sequential([keras.Input((48, 48, 4)), layers.DepthwiseConv2D(3)])
