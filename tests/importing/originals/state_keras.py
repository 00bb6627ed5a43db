"""Keras models to train: one whose passes assign variables, and one that draws and recurs."""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from layers_keras import Codebook, WarmUp


def assigning():
    convolution = layers.SpectralNormalization(layers.Conv2D(2, 3, activation="tanh"))
    rest = layers.Flatten(), layers.Dense(6), WarmUp(), Codebook(), layers.Dense(3)
    return keras.Sequential([keras.Input((8, 8, 1)), convolution, *rest])


def drawing():
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.RandomRotation(0.05),
            layers.GaussianNoise(0.1),
            layers.Reshape((8, 8)),
            layers.Bidirectional(layers.LSTM(4, dropout=0.2, return_sequences=True)),
            layers.GRU(4, reset_after=False),
            layers.Dense(3),
        ]
    )


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model, data, losses = assigning(), np.load("data.npz"), []
    optimizer = keras.optimizers.SGD(0.5)
    for _ in range(6):
        with tf.GradientTape() as tape:
            logits = model(data["x_train"] / 255, training=True)
            each = keras.losses.sparse_categorical_crossentropy(data["y_train"], logits, True)
            loss = tf.reduce_mean(each)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        losses.append(float(loss))
    weights = {f"backbone.{each.path}": each.numpy().tolist() for each in model.weights}
    print(json.dumps([losses, weights]))
