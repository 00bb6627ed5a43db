"""Keras `fit`, as its tutorials write it, with nothing set."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers
from turns import Request, Turns, noise


def apply(described: list[Request], x: Any) -> Any:
    for layer in described:
        if "pads" in layer:
            window = {"strides": layer["stride"], "padding": "same" if layer["same"] else "valid"}
            if any(layer["pads"]) and not layer["same"]:
                if layer["stride"] == 1:
                    window["padding"] = "same"
                else:
                    x = layers.ZeroPadding2D(layer["pads"][0])(x)
        if "l2" in layer:
            penalty = keras.regularizers.L2(layer["l2"]) if layer["l2"] else None
            weighted = {"use_bias": layer["bias"], "kernel_regularizer": penalty}
        match layer["kind"]:
            case "conv" if layer["groups"] > 1:
                x = layers.DepthwiseConv2D(layer["size"], **window, use_bias=layer["bias"])(x)
            case "conv":
                x = layers.Conv2D(layer["out_shape"][-1], layer["size"], **window, **weighted)(x)
            case "dense":
                x = layers.Dense(layer["out_shape"][0], **weighted)(x)
            case "max_pool":
                x = layers.MaxPooling2D(layer["size"], **window)(x)
            case "dropout":
                x = layers.Dropout(layer["rate"])(x)
            case "residual":
                x = layers.add([apply(layer["layers"], x), apply(layer["shortcut"], x)])
            case kind:
                x = {
                    "relu": layers.ReLU,
                    "batch_norm": layers.BatchNormalization,
                    "global_avg_pool": layers.GlobalAveragePooling2D,
                    "flatten": layers.Flatten,
                }[kind]()(x)
    return x


def build(described: list[Request]) -> Any:
    inputs = keras.Input(described[0]["in_shape"])
    return keras.Model(inputs, apply(described, inputs))


def train(request: Request, turns: Turns) -> None:
    model = build(request["layers"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(request["lr"]), loss, metrics=["accuracy"])

    class Timing(keras.callbacks.Callback):
        on_train_batch_end = turns.step_ended

    data = tf.data.Dataset.from_tensor_slices(noise(request)).repeat()
    batches = data.batch(request["batch_size"]).prefetch(1)
    model.fit(batches, steps_per_epoch=10**6, shuffle=False, verbose=0, callbacks=[Timing()])
