"""Habits of Keras models that a port must keep."""

import keras
from keras import layers


def masked():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(ids)
    x = layers.Bidirectional(layers.LSTM(6, return_sequences=True))(x)
    return keras.Model(ids, layers.Dense(2)(layers.GRU(6)(x)))


def signal():
    return keras.Sequential(
        [
            keras.Input((None, 3)),
            layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
            layers.GaussianNoise(0.1),
            layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="elu"),
            layers.SpatialDropout1D(0.1),
            layers.MaxPooling1D(padding="same"),
            layers.TimeDistributed(layers.Dense(4, activation="gelu")),
            layers.GlobalMaxPooling1D(),
        ]
    )


def decoder():
    code = keras.Input((6,))
    x = layers.Reshape((2, 2, 4))(layers.Dense(16)(code))
    x = layers.Conv2DTranspose(4, 3, strides=2, padding="same")(x)
    x = layers.UpSampling2D()(layers.PReLU(shared_axes=[1, 2])(x))
    return keras.Model(code, layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x))


def video():
    """Its normalisation has not been adapted yet, and its LSTMs differ in size."""
    return keras.Sequential(
        [
            keras.Input((3, 6, 6, 2)),
            layers.Normalization(),
            layers.TimeDistributed(layers.Conv2D(4, 3, activation="relu")),
            layers.TimeDistributed(layers.GlobalAveragePooling2D()),
            *(layers.LSTM(units, return_sequences=True) for units in (3, 4, 5)),
        ]
    )


def reduction():
    """Counts a padding that is longer at the end in an average, as NASNet does."""
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 1),
            layers.ZeroPadding2D(((0, 1), (0, 1))),
            layers.AveragePooling2D(3, 2),
        ]
    )
