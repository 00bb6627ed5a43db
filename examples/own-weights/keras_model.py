"""Stands in for your own Keras model. Running it saves model.keras, untrained."""

import keras
from keras import layers

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Conv2D(4, 3, name="stem"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(),
        layers.DepthwiseConv2D(3, strides=2, depth_multiplier=2, name="mix"),
        layers.MaxPooling2D(2),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(16, activation="relu", name="hidden"),
        layers.Dense(10, name="head"),
    ]
)

if __name__ == "__main__":
    model.save("model.keras")
