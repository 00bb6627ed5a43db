"""Keras's parts for scrambled.py."""

import keras
from keras import layers, ops
from scrambled import WIDTH


def layer(name, kind, inputs, activation, fault):
    reach, epsilon = 1 + (fault == "dilation"), 1e-3 if fault == "epsilon" else 1e-5
    weighted = {"use_bias": fault != "no_bias", "trainable": fault != "frozen", "name": name}
    momentum = 0.99 if fault == "momentum" else 0.9
    return {
        "conv": lambda: layers.Conv2D(WIDTH, 3, 1, "same", dilation_rate=reach, **weighted),
        "dense": lambda: layers.Dense(WIDTH, **weighted),
        "batch_norm": lambda: layers.BatchNormalization(-1, momentum, epsilon, name=name),
        "layer_norm": lambda: layers.LayerNormalization(-1, epsilon, name=name),
        "activation": lambda: layers.Activation("silu" if fault else activation, name=name),
        "pool": lambda: (layers.AvgPool2D if fault else layers.MaxPool2D)(3, 1, "same", name=name),
        "dropout": lambda: layers.Dropout(0.3 if fault else 0.1, name=name),
    }[kind]()


def model(layers, forward):
    made = type("Model", (keras.Model,), {"call": forward})()
    for name, each in layers.items():
        setattr(made, name, each)
    return made


def to_tokens(x):
    return ops.reshape(x, (x.shape[0], -1, WIDTH))


def flatten(x):
    return ops.reshape(x, (x.shape[0], -1))


def join(xs):
    return ops.concatenate(xs, -1)


def attend(q, k, v):
    return ops.dot_product_attention(q[:, :, None], k[:, :, None], v[:, :, None])[:, :, 0]
