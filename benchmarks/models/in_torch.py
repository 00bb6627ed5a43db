"""An LSTM and a 3-D U-Net. The files beside this one have the same two in other frameworks."""

import torch
from torch import nn


class Lstm(nn.Module):
    def __init__(self, classes: int, steps: int, inputs: int, width: int) -> None:
        super().__init__()
        self.steps = steps
        self.lstm = nn.LSTM(inputs, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x.unflatten(1, (self.steps, -1)))[0].mean(1))


def block(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for channels in (inputs, outputs):
        layers += nn.Conv3d(channels, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU()
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, classes: int, side: int, width: int) -> None:
        super().__init__()
        self.side, widths = side, [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(block, [1, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in widths[1::-1])
        self.merge = nn.ModuleList(block(2 * n, n) for n in widths[1::-1])
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x.reshape(-1, 1, *[self.side] * 3))]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x).mean((2, 3, 4))
