"""PyTorch at its best: channels last, fused Adam, data in memory, compiled or not."""

import json
import sys
import time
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


def measure_with_data_on_device(request: Request) -> dict[str, float]:
    """The model is compiled with its loss, and replayed as CUDA graphs. No step is waited for."""
    on_gpu, size = request["device"] == "gpu", request["batch_size"]
    device, wait = ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", lambda: None)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    count = request["steps"] * size
    images = torch.rand((count, *request["shape"]), device=device)
    labels = torch.arange(count, device=device) % request["classes"]
    model = build(request["layers"]).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), request["lr"], fused=True)

    @torch.compile(mode="reduce-overhead")
    def loss_of(inputs: Any, targets: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, request["precision"] == "mixed_bfloat16"):
            return nn.functional.cross_entropy(model(inputs.permute(0, 3, 1, 2)), targets)

    batches, warm = torch.randperm(count, device=device).split(size), min(10, request["steps"] // 2)
    for step, rows in enumerate(batches):
        if step == warm:
            wait()
            start = time.perf_counter()
        optimizer.zero_grad()
        loss_of(images[rows], labels[rows]).backward()
        optimizer.step()
    wait()
    return {"samples_per_s": (len(batches) - warm) * size / (time.perf_counter() - start)}


if __name__ == "__main__":
    print(json.dumps(measure_with_data_on_device(json.load(sys.stdin))))
