"""The Keras model of study.yaml, which ends in a softmax."""

import keras
from keras import layers


def classifier(classes):
    return keras.Sequential(
        [
            layers.Conv2D(4, 3, activation="relu", kernel_regularizer="l2", name="stem"),
            layers.BatchNormalization(name="norm"),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.2),
            layers.Dense(classes, activation="softmax", name="head"),
        ]
    )
