"""PyTorch's parts for scrambled.py."""

import torch
from scrambled import WIDTH
from torch import nn

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


def layer(name, kind, inputs, activation, fault):
    reach, epsilon = 1 + (fault == "dilation"), 1e-3 if fault == "epsilon" else 1e-5
    made = {
        "conv": lambda: nn.Conv2d(inputs, WIDTH, 3, 1, reach, reach, bias=fault != "no_bias"),
        "dense": lambda: nn.Linear(inputs, WIDTH, fault != "no_bias"),
        "batch_norm": lambda: nn.BatchNorm2d(WIDTH, epsilon, 0.01 if fault == "momentum" else 0.1),
        "layer_norm": lambda: nn.LayerNorm(WIDTH, epsilon),
        "activation": nn.SiLU if fault else _ACTIVATIONS[activation],
        "pool": lambda: nn.AvgPool2d(3, 1, 1, False, False) if fault else nn.MaxPool2d(3, 1, 1),
        "dropout": lambda: nn.Dropout(0.3 if fault else 0.1),
    }
    return made[kind]().requires_grad_(fault != "frozen")


def model(layers, forward):
    made = type("Model", (nn.Module,), {"forward": forward})()
    for name, each in layers.items():
        setattr(made, name, each)
    return made


def to_tokens(x):
    return x.flatten(2).mT


def flatten(x):
    return x.mT.flatten(1)


def join(xs):
    return torch.cat(xs, 1)


def attend(q, k, v):
    return nn.functional.scaled_dot_product_attention(q, k, v)
