"""A Keras model that version 0.2 imported, for 8×8×1 images."""

import keras
from keras import layers


def sound():
    images = keras.Input((8, 8, 1))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, activation="tanh")(images))
    return keras.Model(images, layers.Dense(3)(layers.Dropout(0.2)(layers.Flatten()(x))))
