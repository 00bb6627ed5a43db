"""Keras `fit`, as its tutorials write it, with nothing set."""

from typing import Any

import keras
from clock import Clock, Request, noise
from keras import layers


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


def measure(request: Request) -> dict[str, float]:
    inputs, clock = keras.Input(request["shape"]), Clock(request)
    model = keras.Model(inputs, apply(request["layers"], inputs))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(request["lr"]), loss, metrics=["accuracy"])

    class Timing(keras.callbacks.Callback):
        on_train_batch_end = clock.step_ended

    model.fit(*noise(request), batch_size=request["batch_size"], verbose=0, callbacks=[Timing()])
    return clock.figures()
