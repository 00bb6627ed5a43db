"""PyTorch at its best on a CPU: channels last, fused Adam, data in memory, compiled or not."""

from typing import Any

import torch
from clock import Clock, Request, noise
from torch import nn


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
        "conv": lambda: nn.Conv2d(*ends, *window, bias=layer["bias"]),
        "dense": lambda: nn.Linear(*ends, bias=layer["bias"]),
        "max_pool": lambda: nn.MaxPool2d(*window, ceil_mode=after > before),
        "dropout": lambda: nn.Dropout(layer["rate"]),
        "residual": lambda: Residual(layer),
        "relu": lambda: nn.ReLU(inplace=True),
        "batch_norm": lambda: nn.BatchNorm2d(ends[0]),
        "global_avg_pool": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "flatten": nn.Flatten,
    }[layer["kind"]]()


def measure(request: Request) -> dict[str, float]:
    torch.set_num_threads(request["threads"])
    (images, labels), clock = map(torch.from_numpy, noise(request)), Clock(request)
    model = build(request["layers"]).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), request["lr"], fused=True)
    if request["contender"] == "torch compiled":
        model = torch.compile(model)
    for rows in torch.randperm(len(labels)).split(request["batch_size"]):
        optimizer.zero_grad()
        logits = model(images[rows].permute(0, 3, 1, 2))
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        clock.step_ended()
    return clock.figures()
