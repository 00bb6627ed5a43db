"""Write files.zip: small models as Keras 2 saves them, and what it computes with each.

Run it in its own folder, with `uv run --python 3.11 --with tensorflow-cpu==2.15.1 make.py`.
"""

import json
import tempfile
import zipfile

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers


def images():
    return keras.Sequential(
        [
            layers.Rescaling(2.0, -1.0, input_shape=(8, 8, 3)),
            layers.RandomFlip(),
            layers.RandomRotation(0.1),
            layers.DepthwiseConv2D(3, padding="same", name="first/depthwise"),
            layers.BatchNormalization(),
            layers.ReLU(6.0),
            layers.SeparableConv2D(4, 3, depthwise_regularizer="l2"),
            layers.LeakyReLU(0.1),
            layers.Conv2DTranspose(3, 2, 2, activation="hard_sigmoid"),
            layers.PReLU(shared_axes=[1, 2]),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.SpatialDropout2D(0.1),
            layers.ThresholdedReLU(0.1),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal()),
        ]
    )


def sequences():
    """Keras 3 hands masks on differently at nearly every one of these layers."""
    ids = keras.Input((6,), dtype="int32")
    a, b = layers.Embedding(9, 4, mask_zero=True, input_length=6)(ids), layers.Embedding(9, 4)(ids)
    lstm = layers.LSTM(2, return_sequences=True, recurrent_activation="hard_sigmoid")
    x = layers.Bidirectional(lstm)(layers.Add()([a, b]))
    x = layers.Multiply()([layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x), a])
    x = layers.Concatenate()([layers.LayerNormalization()(x), b])
    y, state = layers.GRU(3, return_state=True, return_sequences=True)(x)
    y = layers.TimeDistributed(layers.Dense(3))(layers.Attention()([y, y]))
    ends = [
        layers.SimpleRNN(3)(y, initial_state=state),
        layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)])(a * 2.0),
        layers.GlobalMaxPooling1D()(layers.SeparableConv1D(2, 2)(layers.Conv1DTranspose(2, 2)(x))),
        layers.GlobalAveragePooling1D()(y),
    ]
    return keras.Model(ids, layers.Dense(3)(layers.Concatenate()(ends)))


def operations():
    row, frozen = keras.Input((4,)), layers.Dense(4, trainable=False, name="frozen")
    inner = keras.Model(row, layers.BatchNormalization()(frozen(layers.Dropout(0.5)(row))))
    deferred = keras.Sequential([layers.Dense(4), layers.BatchNormalization(renorm=True)])
    rows, shared = keras.Input((3, 4)), layers.Dense(4)
    x = layers.Normalization()(rows)
    x = tf.nn.relu(1 - x * 2.0) + tf.reduce_mean(x, axis=1, keepdims=True) / 3
    x = tf.concat([x[:, ::-1, :2], x[..., 2:]], -1)
    a, b, c = tf.unstack(tf.reshape(x, [tf.shape(x)[0], 3, 4]), axis=1)
    y = inner(shared(a), training=False) + deferred(inner(shared(b))) * np.arange(4, dtype="f")
    y -= tf.cast(c > 1, "float32") ** 2
    return keras.Model(rows, layers.Dense(3)(tf.squeeze(y[:, None], 1)))


def with_lambda():
    return keras.Sequential([layers.Lambda(lambda x: x * 2, input_shape=(3,), name="double")])


def time_major():
    return keras.Sequential([layers.GRU(2, time_major=True, input_shape=(4, 3), name="steps")])


random, expected = np.random.default_rng(0), {}
TOKENS = np.array([[1, 2, 3, 0, 0, 0], [4, 0, 5, 6, 7, 8], [1, 1, 1, 1, 1, 1], [3, 0, 0, 0, 0, 0]])
with zipfile.ZipFile("files.zip", "w", zipfile.ZIP_LZMA) as archive:
    for make in (images, sequences, operations, with_lambda, time_major):
        model = make()
        model.set_weights([x + random.uniform(0, 0.3, x.shape) for x in model.get_weights()])
        for layer in model.layers:
            layer.finalize_state()
        x = TOKENS if make is sequences else random.random((4, *model.input_shape[1:])).round(2)
        expected[make.__name__] = x.tolist(), model(x, training=False).numpy().tolist()
        with tempfile.NamedTemporaryFile(suffix=".h5") as file:
            model.save(file.name)
            archive.write(file.name, f"{make.__name__}.h5")
    archive.writestr("expected.json", json.dumps(expected))
