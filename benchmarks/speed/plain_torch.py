"""PyTorch as its tutorials write it, with nothing set."""

import runpy
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import nn
from turns import Request, Turns, noise


class Residual(nn.Module):
    def __init__(self, layer: Request) -> None:
        super().__init__()
        self.main, self.shortcut = build(layer["layers"]), build(layer["shortcut"])

    def forward(self, x: Any) -> Any:
        return self.main(x) + self.shortcut(x)


def build(described: list[Request]) -> Any:
    return nn.Sequential(*map(build_layer, described))


def build_layer(layer: Request) -> Any:
    ends = layer["in_shape"][-1], layer["out_shape"][-1]
    if "pads" in layer:
        before, after, *_ = layer["pads"]
        window = layer["size"], layer["stride"], before
    return {
        "conv": lambda: nn.Conv2d(*ends, *window, groups=layer["groups"], bias=layer["bias"]),
        "dense": lambda: nn.Linear(*ends, bias=layer["bias"]),
        "max_pool": lambda: nn.MaxPool2d(*window, ceil_mode=after > before),
        "dropout": lambda: nn.Dropout(layer["rate"]),
        "residual": lambda: Residual(layer),
        "relu": lambda: nn.ReLU(inplace=True),
        "batch_norm": lambda: nn.BatchNorm2d(ends[0]),
        "global_avg_pool": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "flatten": nn.Flatten,
    }[layer["kind"]]()


def model_of(request: Request) -> Any:
    if "layers" in request:
        return build(request["layers"])
    source, name = request["call"].rsplit(":", 1)
    names = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    return names[name](**request["arguments"])


def batches(inputs: Any, labels: Any, size: int) -> Iterator[tuple[Any, Any]]:
    while True:
        for rows in torch.randperm(len(labels)).split(size):
            yield inputs[rows], labels[rows]


def train(request: Request, turns: Turns) -> None:
    model, data = model_of(request), map(torch.from_numpy, noise(request, channels_first=True))
    optimizer = torch.optim.Adam(model.parameters(), request["lr"])
    for inputs, labels in batches(*data, request["batch_size"]):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        if request["clip_norm"]:
            nn.utils.clip_grad_norm_(model.parameters(), request["clip_norm"])
        optimizer.step()
        turns.step_ended()
