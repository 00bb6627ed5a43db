"""PyTorch at its best: channels last, fused Adam, data in memory, compiled or not."""

import json
import sys
import time
from typing import Any, NoReturn

import torch
from plain_torch import batches, build, model_of
from torch import nn
from turns import PRODUCT_SIDE, Request, Turns, noise


def train(request: Request, turns: Turns) -> None:
    torch.set_num_threads(request["threads"])
    if request["way"] == "products":
        multiply(turns)
    model = model_of(request)
    is_3d = any(weight.ndim == 5 for weight in model.parameters())
    model.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), request["lr"], fused=True)

    def loss_of(inputs: Any, labels: Any) -> Any:
        logits = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
        return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    if request["way"] == "compiled":
        loss_of = torch.compile(loss_of)
    for batch in batches(*map(torch.from_numpy, noise(request)), request["batch_size"]):
        optimizer.zero_grad()
        loss_of(*batch).backward()
        if request["clip_norm"]:
            nn.utils.clip_grad_norm_(model.parameters(), request["clip_norm"], foreach=True)
        optimizer.step()
        turns.step_ended()


def multiply(turns: Turns) -> NoReturn:
    """A 1×1 convolution is oneDNN's product, which unlike MKL's suits every maker's processor."""
    x = torch.rand(1, 1, PRODUCT_SIDE, PRODUCT_SIDE).permute(0, 3, 1, 2)
    kernel = torch.rand(PRODUCT_SIDE, 1, 1, PRODUCT_SIDE).permute(0, 3, 1, 2)
    while True:
        nn.functional.conv2d(x, kernel)
        turns.step_ended()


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

    steps, warm = torch.randperm(count, device=device).split(size), min(10, request["steps"] // 2)
    for step, rows in enumerate(steps):
        if step == warm:
            wait()
            start = time.perf_counter()
        optimizer.zero_grad()
        loss_of(images[rows], labels[rows]).backward()
        optimizer.step()
    wait()
    return {"samples_per_s": (len(steps) - warm) * size / (time.perf_counter() - start)}


if __name__ == "__main__":
    print(json.dumps(measure_with_data_on_device(json.load(sys.stdin))))
