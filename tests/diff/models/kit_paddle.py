"""Paddle's parts for scrambled.py."""

import paddle
from paddle import nn
from scrambled import WIDTH

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


def layer(name, kind, inputs, activation, fault):
    reach, epsilon = 1 + (fault == "dilation"), 1e-3 if fault == "epsilon" else 1e-5
    bias = False if fault == "no_bias" else None
    made = {
        "conv": lambda: nn.Conv2D(inputs, WIDTH, 3, 1, reach, reach, bias_attr=bias),
        "dense": lambda: nn.Linear(inputs, WIDTH, bias_attr=bias),
        "batch_norm": lambda: nn.BatchNorm2D(WIDTH, 0.99 if fault == "momentum" else 0.9, epsilon),
        "layer_norm": lambda: nn.LayerNorm(WIDTH, epsilon),
        "activation": nn.Silu if fault else _ACTIVATIONS[activation],
        "pool": lambda: (nn.AvgPool2D if fault else nn.MaxPool2D)(3, 1, 1),
        "dropout": lambda: nn.Dropout(0.3 if fault else 0.1),
    }[kind]()
    for each in made.parameters() if fault == "frozen" else ():
        each.stop_gradient = True
    return made


def model(layers, forward):
    made = type("Model", (nn.Layer,), {"forward": forward})()
    for name, each in layers.items():
        setattr(made, name, each)
    return made


def to_tokens(x):
    return x.flatten(2).transpose([0, 2, 1])


def flatten(x):
    return x.transpose([0, 2, 1]).flatten(1)


def join(xs):
    return paddle.concat(xs[::-1], 1)


def attend(q, k, v):
    return nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) / WIDTH**0.5) @ v
