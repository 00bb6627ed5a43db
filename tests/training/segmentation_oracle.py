"""Train a small segmenter in plain PyTorch, in float64. It shares no code with crosstrain."""

import json
import sys

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

data = np.load("arrays.npz")
images = torch.tensor(data["images"]).permute(0, 3, 1, 2).double() / 255
masks = torch.tensor(data["masks"]).long()
weights = {name: x.double().requires_grad_() for name, x in load_file("start.safetensors").items()}
optimizer = torch.optim.SGD(weights.values(), lr=0.5)
count, size, epochs = map(int, sys.argv[1:])


def model(x):
    x = functional.conv2d(x, weights["conv1.weight"], weights["conv1.bias"], padding=1).relu()
    return functional.conv2d(x, weights["conv2.weight"], weights["conv2.bias"])


losses = []
for _ in range(epochs):
    for x, y in zip(images[:count].split(size), masks[:count].split(size), strict=True):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y, ignore_index=255, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

logits, true = model(images[count:]), masks[count:]
predicted, kept = logits.argmax(1), true != 255
sets = [(predicted[kept] == n, true[kept] == n) for n in range(3)]
scores = {
    "loss": functional.cross_entropy(logits, true, ignore_index=255).item(),
    "miou": np.mean([(a & b).sum().item() / (a | b).sum().item() for a, b in sets]),
    "dice": np.mean([2 * (a & b).sum().item() / (a.sum() + b.sum()).item() for a, b in sets]),
}
print(json.dumps({"losses": losses, "scores": scores}))
