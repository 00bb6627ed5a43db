"""The frozen `vit` workload in plain PyTorch, on a prepared dataset. It prints the accuracy.

It is given the head's starting weight and each epoch's order, since 160 steps leave much to luck.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModel

MEAN, STD = (torch.tensor(x)[:, None, None] for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


@torch.no_grad()
def features(backbone: torch.nn.Module, file: Path) -> torch.Tensor:
    found = []
    for images in torch.from_numpy(np.load(file)).permute(0, 3, 1, 2).split(50):
        resized = functional.interpolate((images / 255 - MEAN) / STD, 112, mode="bilinear")
        found.append(backbone(resized).last_hidden_state[:, 0])
    return torch.cat(found)


def main() -> None:
    data, backbone = Path(sys.argv[1]), AutoModel.from_pretrained(sys.argv[2]).eval()
    x, test_x = (features(backbone, data / f"{split}-images.npy") for split in ("train", "test"))
    y, test_y = (torch.from_numpy(np.load(data / f"{s}-labels.npy")) for s in ("train", "test"))
    given = {name: torch.from_numpy(each) for name, each in np.load(sys.argv[3]).items()}
    head = torch.nn.Linear(x.shape[1], 10)
    head.load_state_dict({"weight": given["weight"], "bias": torch.zeros(10)})
    optimizer = torch.optim.Adam(head.parameters(), 1e-3)
    for order in given["orders"]:
        for rows in order.split(128):
            optimizer.zero_grad()
            functional.cross_entropy(head(x[rows]), y[rows]).backward()
            optimizer.step()
    print((head(test_x).argmax(1) == test_y).double().mean().item())


if __name__ == "__main__":
    main()
