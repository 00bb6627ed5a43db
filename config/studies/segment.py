"""A small U-Net that finds two MNIST digits on noise, and names each of their pixels."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

SIDE, DIGIT, CLASSES = 32, 14, 11


class Scenes(torch.utils.data.Dataset):
    """Made-up scenes. A mask holds 0 for the background, and a digit's value plus 1."""

    def __init__(self, digits: np.ndarray, labels: np.ndarray, count: int) -> None:
        halved = functional.avg_pool2d(torch.tensor(digits[: 2 * count]) / 255, 2)
        self.digits, self.labels = halved.numpy(), labels[: 2 * count]

    def __len__(self) -> int:
        return len(self.labels) // 2

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng(index)
        image = random.uniform(0, 0.3, (SIDE, SIDE)).astype(np.float32)
        mask = np.zeros((SIDE, SIDE), np.int64)
        for half in range(2):
            top, left = random.integers(SIDE - DIGIT + 1), half * SIDE // 2 + random.integers(3)
            place, ink = (
                np.s_[top : top + DIGIT, left : left + DIGIT],
                self.digits[2 * index + half],
            )
            image[place] = np.maximum(image[place], ink)
            mask[place][ink > 0.3] = self.labels[2 * index + half] + 1
        return {"image": image[None], "mask": mask}


def read(root: str, name: str, header: int) -> np.ndarray:
    """Read one of MNIST's four files from `root`, or else have torchvision fetch them."""
    if not (found := sorted(Path(root).rglob(f"{name}-*.gz"))):
        from torchvision.datasets import MNIST

        found = sorted(Path(MNIST(root, download=True).raw_folder).glob(f"{name}-*.gz"))
    return np.frombuffer(gzip.decompress(found[0].read_bytes()), np.uint8, offset=header)


def scenes(root: str, train: int, test: int) -> dict[str, Scenes]:
    def split(name: str, count: int) -> Scenes:
        digits = read(root, f"{name}-images", 16).reshape(-1, 28, 28)
        return Scenes(digits, read(root, f"{name}-labels", 8), count)

    return {"train": split("train", train), "test": split("t10k", test)}


def block(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += convolution, nn.GroupNorm(4, outputs), nn.SiLU()
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[1::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[1::-1])
        self.head = nn.Conv2d(width, CLASSES, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(functional.avg_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def overlap(chances: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Average the classes' Dice scores, each of which is over the whole batch."""
    wanted = functional.one_hot(mask, CLASSES).permute(0, 3, 1, 2)
    both, either = (x.sum((0, 2, 3)) for x in (chances * wanted, chances + wanted))
    return ((2 * both + 1) / (either + 1)).mean()


def loss(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits, mask) + 1 - overlap(logits.softmax(1), mask)


def dice(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return overlap(functional.one_hot(logits.argmax(1), CLASSES).permute(0, 3, 1, 2), mask)
