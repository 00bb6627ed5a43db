"""Examples kept on TensorFlow's device."""

import numpy as np
import tensorflow as tf

from crosstrain.backends.storage import Array


class Storage:
    def put(self, values: np.ndarray) -> Array:
        # A constant is made on the host. This copies it to the GPU, if there is one.
        return tf.identity(tf.constant(values))

    def take(self, values: Array, index: Array, axis: int) -> Array:
        return tf.gather(values, index, axis=axis)

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return tf.reshape(values, shape)

    def floats(self, values: Array) -> Array:
        return tf.cast(values, tf.float32)
