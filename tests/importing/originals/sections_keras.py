"""A Keras model whose float32 layer and cast each hold values beyond float16."""

import keras
from keras import layers, ops


class Scaled(keras.Layer):
    def call(self, x):
        return ops.cast(ops.tanh(ops.cast(x, "float32") * 60000 * 8 / 60000), self.compute_dtype)


def build():
    x = keras.Input((4,))
    wide = layers.Dense(8, "tanh", dtype="float32", name="wide")(x * 1e5)
    narrow = Scaled()(layers.Dense(8, name="narrow")(x))
    return keras.Model(x, layers.Dense(3, name="head")(wide + narrow))


def restored():
    """A model that is read from its configuration names float32 for every layer."""
    x = keras.Input((4,))
    config = keras.Model(x, layers.Dense(3)(layers.Dense(8)(x))).get_config()
    for each in config["layers"][1:]:
        each["config"]["dtype"] = "float32"
    return keras.Model.from_config(config)
