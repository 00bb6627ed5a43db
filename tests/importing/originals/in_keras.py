"""Models as users write them in Keras, for 8×8×3 images."""

import keras
import tensorflow as tf
from keras import layers, ops


class Scaled(keras.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape=shape[-1:], initializer="zeros", name="gamma")

    def call(self, x):
        return x * self.gamma


def branches(classes, dropout=0.3):
    """It has two branches, a squeeze-and-excite, a tied layer, a frozen one and a regulariser."""
    images = keras.Input((8, 8, 3))
    x = layers.Conv2D(8, 3, padding="same", name="stem", trainable=False)(images)
    x = layers.BatchNormalization(momentum=0.8, epsilon=1e-3, name="norm")(x)
    left = layers.SeparableConv2D(8, 3, strides=2, padding="same", activation="gelu")(x)
    right = layers.AveragePooling2D(3, 2, "same")(
        layers.Conv2D(8, 3, padding="same", dilation_rate=2)(x)
    )
    gate = layers.Dense(8, "sigmoid", name="gate")(
        layers.GlobalAveragePooling2D(keepdims=True)(left)
    )
    x = left * gate + Scaled(name="scaled")(right)
    x = layers.SpatialDropout2D(dropout)(layers.LayerNormalization(name="layer_norm")(x))
    top, middle, low, _ = ops.unstack(x, axis=1)
    x = ops.stack([low, top, top, middle], 1)
    tied = layers.Dense(8, "silu", kernel_regularizer=keras.regularizers.L2(0.01), name="tied")
    x = layers.Dropout(dropout)(layers.Flatten()(tied(tied(x))))
    return keras.Model(images, layers.Dense(classes, "softmax", name="head")(x))


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.patches = layers.Conv2D(8, 4, 4)
        self.up = layers.Conv2DTranspose(4, 3, 2, "same")
        self.attend = layers.MultiHeadAttention(2, 4, dropout=0.2)
        self.others = [layers.BatchNormalization(scale=False), layers.GroupNormalization(2)]
        self.others += [layers.PReLU(), layers.UpSampling2D(2)]
        self.head = layers.Dense(classes)

    def call(self, images, training=False):
        x = self.up(self.patches(ops.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)], mode="reflect")))
        for layer in self.others:
            x = layer(x)
        tokens = tf.reshape(layers.MaxPooling2D(4)(x)[..., ::-1], (tf.shape(x)[0], -1, 4))
        tokens = tokens + self.attend(tokens, tokens, training=training)
        if training:
            tokens = tokens * keras.random.uniform((ops.shape(tokens)[0], 1, 1), 0.5, 1.5)
        return self.head(ops.concatenate([tokens[:, 0], ops.max(ops.elu(tokens), 1)], -1))


class Unsupported(keras.Model):
    def call(self, images):
        x = tf.math.erfinv(ops.mean(images, (1, 2)))  # first
        return tf.math.bessel_i0(x)  # second


class Branching(keras.Model):
    def call(self, images):
        if ops.mean(images) > 0.5:  # decides
            images = images * 2
        return ops.mean(images, (1, 2))


def with_sigmoid(classes):
    return keras.Sequential([layers.Flatten(), layers.Dense(classes, "sigmoid")])
