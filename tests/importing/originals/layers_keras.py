"""Small models of Keras's layers and operations. A name starts with its group."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ROW, STEPS, IMAGE, VOLUME, TOKENS = (6,), (5, 4), (7, 6, 3), (4, 5, 4, 2), (5,)


def examples(count, shape):
    random = np.random.default_rng(count)
    if shape == TOKENS:
        # Padding comes at either end, in the middle, and for a whole example.
        kept = np.resize([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [0] * 5, [1] * 5], (count, 5))
        return random.integers(1, 9, (count, 5)) * kept * 1.0
    return random.random((count, *shape)) if shape == IMAGE else random.normal(size=(count, *shape))


class Applied(keras.Model):
    """A function of the inputs and of some layers. A weight comes first, to get its gradient."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts, self.gain = function, list(parts), self.add_weight((), "ones")

    def call(self, x):
        ys = tf.nest.flatten(self.function(x * self.gain, *self.parts))
        return tf.concat([tf.cast(tf.reshape(y, (x.shape[0], -1)), x.dtype) for y in ys], 1)


def of(shape, function, *makers):
    return shape, lambda: Applied(function, *(make() for make in makers))


def later(kind, *given, **named):
    return lambda: getattr(layers, kind)(*given, **named)


def each_of(shape, *makers):
    return of(shape, lambda x, *parts: [part(x) for part in parts], *makers)


def first(*makers, shape=IMAGE):
    """Layers that come before any weight."""
    last = layers.Flatten, later("Dense", 2)
    return shape, lambda: keras.Sequential([keras.Input(shape), *(e() for e in (*makers, *last))])


def masked(function, *makers):
    def make():
        ids = keras.Input(TOKENS)
        x = layers.Embedding(9, 4, mask_zero=True)(ids)
        ys = tf.nest.flatten(function(x, *(each() for each in makers)))
        return keras.Model(ids, ops.concatenate([layers.Flatten()(y) for y in ys], 1))

    return TOKENS, make


def each_masked(*makers):
    return masked(lambda x, *parts: [part(x) for part in parts], *makers)


def both_ways(kind, *given, merge="concat", **named):
    return lambda: layers.Bidirectional(later(kind, *given, **named)(), merge)


class Cell(keras.Layer):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(3, "tanh"), layers.Dropout(0.3)

    def build(self, shape):
        self.dense.build((None, shape[-1] + 3))

    def call(self, x, state, training=False):
        y = self.dense(ops.concatenate([self.dropout(x, training=training), state[0]], 1))
        return y * 2, [y]


class Codebook(keras.Layer):
    def build(self, shape):
        self.codes = self.add_weight((4, shape[-1]), "normal", trainable=False, name="codes")
        self.uses = self.add_weight((4,), "ones", trainable=False, name="uses")

    def call(self, x, training=False):
        nearest = ops.argmin(ops.sum((x[:, None] - self.codes) ** 2, -1), 1)
        if training:
            hits = ops.one_hot(nearest, 4)
            self.uses.assign(0.9 * self.uses + 0.1 * ops.sum(hits, 0))
            self.codes.assign_add(0.1 * (ops.transpose(hits) @ x - self.codes) / self.uses[:, None])
        return x + ops.stop_gradient(ops.take(self.codes, nearest, 0) - x)


class WarmUp(keras.Layer):
    def build(self, shape):
        self.step = self.add_weight((), "zeros", "int32", trainable=False, name="step")
        order = keras.initializers.Constant(np.roll(np.arange(shape[-1]), 2))
        self.order = self.add_weight(shape[-1:], order, "int32", trainable=False, name="order")
        self.seen = keras.metrics.Mean()

    def call(self, x, training=False):
        if training:
            self.step.assign_add(1)
            self.seen.update_state(x)
        share = ops.minimum(ops.cast(self.step + self.step // 2 % 2, x.dtype) / 9, 1.0)
        return ops.take(x, self.order, 1) * share


class Sampling(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        mean, log_variance = ops.split(x, 2, 1)
        self.add_loss(ops.mean(mean**2 + ops.exp(log_variance) - log_variance))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


def ranks(x):
    return ops.argsort(x, -1)


def ctc(x):
    labels = ops.cast(ranks(x[:, 0])[:, :2] // 2 * 3, "int32")
    labels = ops.concatenate([labels[:, :1] * 0 + 3, labels[:, 1:]], 1)
    steps, counts = 4 + ranks(x[:, 1])[:, 0] % 2, 1 + ranks(x[:, 2])[:, 0] % 2
    return keras.losses.ctc(labels, x), ops.ctc_loss(labels % 3, x, counts, steps, 3)


def pairs(x):
    return ops.stack([ops.arange(x.shape[0]), ops.cast(ops.argmax(x[:, :, 0], 1), "int32")], 1)


def by_column(function):
    return lambda x: ops.transpose(function(ops.transpose(x)))


SEQUENCES, STATES = {"return_sequences": True}, {"return_sequences": True, "return_state": True}
UNIT, IDS, PLACES = {"value_range": (0, 1)}, np.array([2, 0, -1, 2, 1, 0]), [[1], [4], [1]]
FIRST = {"data_format": "channels_first"}
MODELS = {
    "windows 1": each_of(
        STEPS,
        later("Conv1D", 4, 2, padding="causal", dilation_rate=2, groups=2),
        later("Conv1DTranspose", 3, 3, 2, "same"),
        later("DepthwiseConv1D", 2, 2, "same", depth_multiplier=2),
        later("SeparableConv1D", 3, 2, dilation_rate=2),
        later("MaxPooling1D", 2, padding="same"),
        later("AveragePooling1D", 3, 2, "same", **FIRST),
        later("UpSampling1D", 2),
        later("Cropping1D", 1),
        later("AdaptiveAveragePooling1D", 3),
    ),
    "windows 2": each_of(
        IMAGE,
        later("Conv2D", 6, 3, 2, "same", groups=3),
        later("Conv2DTranspose", 2, (2, 3), 2, output_padding=1),
        later("DepthwiseConv2D", 3, padding="same", dilation_rate=2),
        later("SeparableConv2D", 2, 3, 2, depth_multiplier=2),
        later("AdaptiveMaxPooling2D", (3, 4)),
    ),
    "windows 3": each_of(
        VOLUME,
        later("Conv3D", 4, (2, 3, 2), (1, 2, 2), "same"),
        later("Conv3D", 4, 2, dilation_rate=(2, 1, 2), groups=2),
        later("Conv3DTranspose", 2, (2, 3, 3), (2, 1, 2), "same"),
        later("UpSampling3D", (1, 2, 2)),
        later("ZeroPadding3D", 1),
        later("Cropping3D", 1),
        layers.GlobalMaxPooling3D,
    ),
    "windows 3 pools": each_of(
        VOLUME, later("MaxPooling3D", 2, padding="same"), later("AveragePooling3D", 3, 2, "same")
    ),
    "windows patches": of(
        VOLUME,
        lambda x: (
            ops.image.extract_patches(x[:, 0], 2, 1, padding="same"),
            ops.image.extract_patches(x, (2, 2, 3)),
            tf.nn.depth_to_space(x[..., 0], 2),
            tf.nn.space_to_depth(x[:, :, 0], 2),
        ),
    ),
    "windows resizes": each_of(
        IMAGE,
        later("UpSampling2D", 2, interpolation="bicubic"),
        later("UpSampling2D", 2, interpolation="lanczos3"),
        later("Resizing", 4, 3, antialias=True),
        later("Resizing", 4, 9, crop_to_aspect_ratio=True),
        later("Resizing", 4, 9, pad_to_aspect_ratio=True),
        later("CenterCrop", 4, 4),
    ),
    "whole lstm": each_of(
        STEPS,
        later("LSTM", 3, dropout=0.3),
        later("LSTM", 3, "relu", use_bias=False, go_backwards=True, **STATES),
        both_ways("LSTM", 2, **STATES),
    ),
    "whole gru": each_of(
        STEPS,
        later("GRU", 3, dropout=0.3, **STATES),
        later("GRU", 3, reset_after=False, go_backwards=True),
        both_ways("GRU", 2, merge="mul", use_bias=False),
    ),
    "whole rnn": each_of(
        STEPS, later("SimpleRNN", 3, dropout=0.3, **STATES), both_ways("SimpleRNN", 2, "relu")
    ),
    "whole lstm masked": each_masked(
        later("LSTM", 3),
        later("LSTM", 3, go_backwards=True, **STATES),
        both_ways("LSTM", 2, **STATES),
        later("LSTM", 3, zero_output_for_mask=True),
    ),
    "whole gru masked, from a state": masked(
        lambda x, a, b, c: [e(x, initial_state=a(x) + 1, mask=x._keras_mask) for e in (b, c)],
        later("GRU", 3),
        later("GRU", 3),
        later("GRU", 3, **STATES),
    ),
    "unrolled dropout": each_masked(
        both_ways("LSTM", 2, dropout=0.2, recurrent_dropout=0.3, **SEQUENCES)
    ),
    "unrolled gates": each_of(STEPS, later("GRU", 2, "elu", "hard_sigmoid", go_backwards=True)),
    "unrolled cells": each_masked(
        lambda: layers.RNN(Cell(), **STATES),
        lambda: layers.RNN([layers.LSTMCell(2), layers.GRUCell(3)]),
    ),
    "unrolled convolutions": each_of(VOLUME, later("ConvLSTM2D", 2, 2, padding="same")),
    "unrolled loops": of(
        STEPS,
        lambda x: (
            ops.fori_loop(0, 3, lambda i, y: ops.sin(y) + x[:, i, None], x),
            ops.scan(lambda c, r: (c * r, c + r), x[:, 0], ops.moveaxis(x, 1, 0))[0],
        ),
    ),
    "masks attention": masked(
        lambda x, a, b, c, d, e: (a(x, x, use_causal_mask=True), b([x, x]), c([x, x]), e(d(x, x))),
        later("MultiHeadAttention", 2, 3, dropout=0.2),
        later("Attention", use_scale=True, dropout=0.2),
        layers.AdditiveAttention,
        later("GroupQueryAttention", 2, 4, 2),
        layers.LayerNormalization,
    ),
    "masks by value": of(
        STEPS,
        lambda x, a, b, c, d: (
            b(y := a(x * ops.cast(x[..., :1] > -0.5, x.dtype))),
            c(y),
            d(y[..., 0], mask=x[..., 1] > 0),
        ),
        layers.Masking,
        later("GRU", 2),
        lambda: layers.TimeDistributed(layers.Dense(2)),
        layers.Softmax,
    ),
    "masks pooling": of(
        STEPS,
        lambda x, pool: pool(x, mask=ops.logical_or(x[..., 0] > 0, np.arange(5) == 0)),
        layers.GlobalAveragePooling1D,
    ),
    "norms": each_of(
        STEPS,
        later("GroupNormalization", 2),
        layers.UnitNormalization,
        layers.RMSNormalization,
        later("LayerNormalization", rms_scaling=True),
    ),
    "state masked norm": each_masked(layers.BatchNormalization),
    "state renorm": each_of(ROW, later("BatchNormalization", renorm=True)),
    "state spectral": each_of(IMAGE, lambda: layers.SpectralNormalization(layers.Conv2D(2, 2), 2)),
    "state codebook": each_of(ROW, Codebook),
    "state counter": each_of(ROW, WarmUp),
    "indices gather": of(
        STEPS,
        lambda x: (
            tf.gather(x, ranks(x[..., 0])[:, :2], batch_dims=1),
            tf.gather(x, ranks(x[:, 0])[:, :2], axis=2, batch_dims=1),
            tf.gather_nd(x, ranks(x[:, :2, :3])[..., :2], batch_dims=1),
            tf.gather_nd(x, pairs(x)),
            ops.take_along_axis(x, ranks(x), 2),
            tf.reverse_sequence(x, ranks(x[..., 0])[:, 0], 1, 0),
        ),
    ),
    "indices scatter": of(
        STEPS,
        lambda x: (
            ops.scatter(pairs(x), x[:, 0], x.shape),
            ops.scatter_update(x, pairs(x), x[:, 1] * 2),
            ops.scatter_update(x, pairs(x), x[:, 1] * 2, "add"),
            ops.scatter_update(x, pairs(x), x[:, 1] * 2, "max"),
        ),
    ),
    "indices segments": of(
        ROW,
        lambda x: [
            by_column(lambda y, f=f: f(y, IDS, 3))(x) for f in (ops.segment_sum, ops.segment_max)
        ],
    ),
    "indices slices": first(
        later("Lambda", lambda x: ops.slice_update(x, (0, 1, 3), x[:, :2, :2] * 2)), shape=STEPS
    ),
    "indices order": of(
        STEPS,
        lambda x: (
            *(ops.sort(x, 1), ops.argsort(x), *ops.top_k(x, 2), ops.median(x, 1)),
            *(ops.cumsum(x, 1), tf.cumsum(x, 2, True, True), ops.cumprod(x, -1)),
        ),
    ),
    "indices encodings": first(
        later("Discretization", [-0.5, 0.0, 0.75]),
        later("CategoryEncoding", 4, "multi_hot"),
        shape=ROW,
    ),
    "ctc": of(STEPS, ctc),
    "arithmetic": of(
        ROW,
        lambda x: (
            *(ops.arctan2(x, x[:, ::-1]), ops.arcsinh(x), ops.arccosh(x * x + 2)),
            *(ops.arctanh(ops.sin(x) / 2), ops.mod(x, 0.75), ops.floor_divide(x, 0.75)),
            *(tf.math.lgamma(x), tf.math.digamma(x)),
            *(ranks(x) // -4, tf.linalg.diag(x), ops.full_like(x, 2) * x),
        ),
    ),
    "draws noise": each_of(
        STEPS,
        later("GaussianNoise", 0.3),
        later("GaussianDropout", 0.3),
        later("AlphaDropout", 0.3),
        later("SpatialDropout1D", 0.3),
    ),
    "draws sampling": each_of(ROW, Sampling),
    "draws of TensorFlow": of(
        ROW,
        lambda x: (
            tf.nn.dropout(x, 0.25) + tf.random.normal(tf.shape(x), dtype=x.dtype),
            tf.random.uniform(tf.shape(x), 2, 7, tf.int32),
        ),
    ),
    **{
        f"augment {mode}": first(
            later("RandomRotation", 0.3, mode, fill_value=0.25),
            later("RandomTranslation", 1.0, 0.4, mode, "nearest"),
            later("RandomZoom", (-0.5, 0.9), 0.3, fill_mode=mode),
        )
        for mode in ("reflect", "wrap", "nearest", "constant")
    },
    **{
        f"augment {kind}": first(later(kind, *given, **named))
        for kind, given, named in [
            ("RandomFlip", (), {}),
            ("RandomShear", (0.3, 0.2), {}),
            ("RandomContrast", (0.4,), UNIT),
            ("RandomBrightness", (0.4,), UNIT),
            ("RandomGrayscale", (0.5,), {}),
            ("RandomHue", (0.4,), UNIT),
            ("RandomSaturation", (0.4,), UNIT),
            ("RandomColorJitter", ((0, 1), 0.2, 0.2, 0.2, 0.2), {}),
            ("RandomColorDegeneration", (0.4,), UNIT),
            ("RandomSharpness", (0.4,), UNIT),
            ("RandomInvert", (0.5,), UNIT),
            ("RandomErasing", (), UNIT),
            ("RandomGaussianBlur", (), UNIT),
            ("RandomPosterization", (3,), UNIT),
            ("Solarization", (0.2, 0.5), UNIT),
            ("AutoContrast", (), UNIT),
        ]
    },
    **{
        f"refused {kind}": first(later(kind, **named))
        for kind, named in [
            ("RandomPerspective", {}),
            ("RandomElasticTransform", UNIT),
            ("RandAugment", UNIT),
            ("AugMix", UNIT),
            ("MixUp", {}),
            ("CutMix", {}),
        ]
    },
    "augment RandomCrop": first(later("RandomCrop", 4, 3), layers.GlobalAveragePooling2D),
    "refused Equalization": each_of(IMAGE, later("Equalization", bins=4)),
    "refused stateful": each_of(STEPS, later("LSTM", 2, stateful=True)),
    "refused late rotation": each_of(IMAGE, later("RandomRotation", 0.1)),
    "refused fixed seed": of(ROW, lambda x: x + keras.random.normal(x.shape, seed=3)),
    "refused gamma": of(ROW, lambda x: x + keras.random.gamma(x.shape, 2.0)),
    "refused branch": of(ROW, lambda x: ops.cond(x[0, 0] > 0, lambda: x, lambda: -x)),
    "refused boolean mask": of(ROW, lambda x: x * tf.reduce_sum(x[x > 0])),
}


def build(name):
    return MODELS[name][1]()
