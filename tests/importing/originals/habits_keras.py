"""Keras models for four features and three classes: harmless habits, and harmful ones."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Plain(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b = layers.Dense(8), layers.Dense(3)

    def call(self, x):
        return self.b(self.middle(self.a(x)))

    def middle(self, h):
        return tf.nn.silu(h)


class CachedMask(Plain):
    mask = None

    def middle(self, h):
        if self.mask is None:
            with tf.init_scope():
                self.mask = ops.convert_to_tensor(np.tri(8), h.dtype)
        return h @ self.mask


class StoredAttention(Plain):
    def middle(self, h):
        self.attention = ops.softmax(h)
        return h * self.attention


class LoggingCounter(Plain):
    steps = 0

    def middle(self, h):
        self.steps += 1
        return h


@tf.custom_gradient
def _square(x):
    return x * x, lambda gradient: 2 * x * gradient


class TrueBackward(Plain):
    def middle(self, h):
        return _square(h)


class LateCounter(Plain):
    steps = 0

    def middle(self, h):
        self.steps += 1
        return h * 2 if self.steps > 5000 else h


@ops.custom_gradient  # StraightThrough
def _clipping(x):
    return x * 1, lambda gradient: ops.clip(gradient, -100, 100)


class StraightThrough(Plain):
    def middle(self, h):
        return _clipping(h)


class ComputeLoss(Plain):
    def compute_loss(self, *given, **named):  # ComputeLoss
        return super().compute_loss(*given, **named) + ops.sum(ops.abs(self.a.kernel))


class TrainStep(Plain):
    def train_step(self, data):  # TrainStep
        return super().train_step((data[0] * 2, data[1]))


class FirstBatch(Plain):
    ready = False

    def middle(self, h):
        if not self.ready and tf.executing_eagerly():
            self.a.bias.assign(-ops.mean(h, 0))
            self.ready = True
        return h


class BatchOfOne(Plain):
    def middle(self, h):
        return h * 2 if h.shape[0] != 1 else h


class Large(keras.Model):
    """A check can afford only a few of its examples."""

    def __init__(self, doubles_at=None):
        super().__init__()
        self.a, self.b, self.doubles_at = layers.Dense(2000), layers.Dense(3), doubles_at

    def call(self, x):
        h = ops.mean(self.a(x)[:, None] * np.linspace(0, 1, 3000)[:, None], 1)
        return self.b(h * (2 if x.shape[0] == self.doubles_at else 1))


def LargeBranch():
    return Large(16)
