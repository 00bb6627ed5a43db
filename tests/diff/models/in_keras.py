"""The same models as in_paddle.py and in_torch.py. `fault` plants one difference."""

import keras
import tensorflow as tf
from arrays import W, blocks
from keras import layers, ops


def ConvNet(fault="", l2=0.0):
    images = keras.Input((16, 20, 3))
    x = images if fault == "same" else layers.ZeroPadding2D(1)(images)
    x = layers.Conv2D(6, 3, 2, "same" if fault == "same" else "valid", name="entry")(x)
    fill = 0.0 if fault == "zeros_win" else -1e30
    x = layers.Lambda(lambda x: ops.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill))(
        x
    )
    x = layers.MaxPool2D(3, 2, name="max_a")(x)
    y = layers.Conv2D(6, 3, padding="same", use_bias=fault != "no_bias", name="inner")(x)
    epsilon, momentum = 1e-3 if "epsilon" in fault else 1e-5, 0.1 if "momentum" in fault else 0.9
    norm = Inference if fault == "stored_statistics" else layers.BatchNormalization
    y = norm(epsilon=epsilon, momentum=momentum, name="bn")(y)
    y = layers.Activation(
        (lambda y: tf.maximum(y, 0)) if fault == "maximum" else "relu", name="relu"
    )(y)
    x = layers.Lambda(ops.stop_gradient, x.shape[1:], name="skip")(x) if "detach" in fault else x
    x = layers.Add(name="sum")([y, x])
    x = layers.ZeroPadding2D(1)(x) if "counted" in fault else x
    x = layers.AveragePooling2D(3, 1, "valid" if "counted" in fault else "same", name="average")(x)
    x = layers.UpSampling2D(2, interpolation="bilinear", name="double")(x)
    x = layers.Flatten()(layers.MaxPool2D(3, 2, name="max_b")(x))
    gelu = lambda x: ops.gelu(x, approximate="gelu" in fault)  # noqa: E731
    x = layers.Dense(
        12, gelu, kernel_regularizer=keras.regularizers.l2(l2) if l2 else None, name="wide"
    )(x)
    x = (
        x
        if fault == "no_dropout"
        else layers.Dropout(0.8 if "keep_rate" in fault else 0.2, name="thin")(x)
    )
    x = layers.Dense(12, "tanh", trainable=fault != "frozen", name="mix")(x)
    return keras.Model(images, layers.Dense(5, name="classes")(x))


class Inference(layers.BatchNormalization):
    def call(self, x):
        return super().call(x, training=False)


class Heads(layers.Layer):
    def __init__(self, fault, name):
        super().__init__(name=name)
        self.o, self.v, self.k, self.q = (layers.Dense(16) for _ in range(4))
        self.fault = fault

    def call(self, x):
        heads, length = 4 if self.fault == "heads" else 2, x.shape[1]
        k, v, q = (
            tf.reshape(e(x), [-1, length, heads, 16 // heads]) for e in (self.k, self.v, self.q)
        )
        scores = tf.einsum("bthd,bshd->bhts", q * (0.25 if self.fault == "scale" else 8**-0.5), k)
        allowed = tf.range(length)[:, None] >= tf.range(length)
        weights = tf.nn.softmax(tf.where(allowed ^ (self.fault == "mask"), scores, -1e9))
        y = tf.einsum(f"bhts,bshd->{'bhtd' if self.fault == 'merge' else 'bthd'}", weights, v)
        return self.o(tf.reshape(y, [-1, length, 16]))


class Transformer(keras.Model):
    def __init__(self, fault=""):
        super().__init__()
        self.words, self.order = layers.Embedding(30, 16, name="words"), layers.Embedding(9, 16)
        epsilons = 1e-5, 1e-5, 1e-5, 1e-6 if fault == "epsilon" else 1e-5
        self.norms = [
            layers.LayerNormalization(epsilon=e, name=f"n{n}") for n, e in enumerate(epsilons)
        ]
        self.builtin, self.own = layers.MultiHeadAttention(2, 8), Heads(fault, "own")
        self.mlps = [
            keras.Sequential([layers.Dense(24, "silu"), layers.Dense(16)]) for _ in range(2)
        ]
        self.out = layers.Dense(30, use_bias=False, name="out") if fault == "untied" else None

    def call(self, ids):
        x = self.words(ids) + self.order(ops.arange(ids.shape[1]))
        y = self.norms[0](x)
        x += self.builtin(y, y, use_causal_mask=True)
        x += self.mlps[0](self.norms[1](x))
        x += self.own(self.norms[2](x))
        x += self.mlps[1](self.norms[3](x))
        return self.out(x) if self.out else ops.matmul(x, ops.transpose(self.words.embeddings))


def Recurrent(fault=""):
    gate = "hard_sigmoid" if fault == "hard_gates" else "sigmoid"
    lstm = layers.LSTM(5, recurrent_activation=gate, return_sequences=True)
    gru = layers.GRU(7, reset_after=fault != "reset_after", name="gru")
    return keras.Sequential(
        [keras.Input((6, 4)), layers.Bidirectional(lstm, name="bi"), gru, layers.Dense(3)]
    )


def Converted(fault=""):
    images = keras.Input((5, 7, 3))
    x = layers.Flatten()(layers.Conv2D(4, 3, use_bias=False, name="conv")(images))
    x = layers.Dense(12, "tanh", False, name="flat")(x)
    x = layers.Reshape((2, 6))(layers.Dense(12, use_bias=False, name="square")(x))
    x = layers.LSTM(5, return_sequences=True, name="lstm")(x)
    q, k, v = (layers.Dense(5, use_bias=False, name=name)(x) for name in ("qkv", "k", "v"))
    model = keras.Model(images, layers.Attention()([q, v, k]))
    gates = [0, 1, 3, 2] if fault == "gates" else [0, 1, 2, 3]
    flat = W["flat"].reshape(12, 4, 15).swapaxes(1, 2).reshape(12, 60)
    bias = W["bias_ih"] + W["bias_hh"] * (fault != "biases")
    fused = blocks(W["qkv"], [1, 0, 2] if fault == "fused" else [0, 1, 2])
    weights = {
        "conv": [W["conv"].T if fault == "kernel" else W["conv"].transpose(2, 3, 1, 0)],
        "flat": [(W["flat"] if fault == "flatten" else flat).T],
        "square": [W["square"] if fault == "square" else W["square"].T],
        "lstm": [blocks(each, gates).T for each in (W["ih"], W["hh"], bias)],
        **{name: [fused[5 * n : 5 * n + 5].T] for n, name in enumerate(("qkv", "k", "v"))},
    }
    for name, values in weights.items():
        model.get_layer(name).set_weights(values)
    return model
