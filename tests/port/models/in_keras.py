"""Three unlike models in Keras."""

import keras
from keras import layers, ops


def convnet():
    """The usual first model: a sequence that flattens, with a penalty and a frozen layer."""
    return keras.Sequential(
        [
            keras.Input((16, 16, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, activation="relu", trainable=False),
            layers.MaxPooling2D(),
            layers.Conv2D(8, 3, padding="same", activation="relu", kernel_regularizer="l2"),
            layers.AveragePooling2D(2, padding="same"),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )


def separable():
    """A functional model with no classes, whose blocks pad as `same` does under a stride."""
    x = source = keras.Input((None, None, 3))
    x = layers.Conv2D(4, 3, strides=2, padding="same", kernel_initializer="he_normal")(x)
    for filters in (8, 12, 16):
        skip = layers.Conv2D(filters, 1, strides=2, padding="same")(x)
        x = layers.SeparableConv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.Activation("swish")(layers.BatchNormalization()(x))
        x = layers.MaxPooling2D(3, strides=2, padding="same")(x) + skip
    return keras.Model(source, layers.Dense(5)(layers.GlobalAveragePooling2D()(x)))


class TransformerBlock(layers.Layer):
    def __init__(self, width):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, width // 2)
        self.feed_forward = keras.Sequential(
            [layers.Dense(2 * width, activation="gelu"), layers.Dense(width)]
        )
        self.first_norm = layers.LayerNormalization(epsilon=1e-6)
        self.second_norm = layers.LayerNormalization(epsilon=1e-6)
        self.dropout = layers.Dropout(0.1)

    def call(self, x):
        x = self.first_norm(x + self.dropout(self.attention(x, x)))
        return self.second_norm(x + self.feed_forward(x))


class Classifier(keras.Model):
    def __init__(self, vocabulary=50, width=16):
        super().__init__()
        self.tokens = layers.Embedding(vocabulary, width)
        self.positions = layers.Embedding(32, width)
        self.blocks = [TransformerBlock(width) for _ in range(2)]
        self.head = layers.Dense(3)

    def call(self, ids):
        x = self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(ops.max(x, axis=1))
