"""The models of in_torch.py, in Paddle."""

import paddle
from paddle import nn


class Lstm(nn.Layer):
    def __init__(self, classes: int, steps: int, inputs: int, width: int) -> None:
        super().__init__()
        self.steps = steps
        self.lstm = nn.LSTM(inputs, width, 2, direction="bidirectional")
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.lstm(x.reshape([0, self.steps, -1]))[0].mean(1))


def block(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for channels in (inputs, outputs):
        layers += nn.Conv3D(channels, outputs, 3, padding=1), nn.BatchNorm3D(outputs), nn.ReLU()
    return nn.Sequential(*layers)


class UNet(nn.Layer):
    def __init__(self, classes: int, side: int, width: int) -> None:
        super().__init__()
        self.side, widths = side, [width, 2 * width, 4 * width]
        self.down = nn.LayerList(list(map(block, [1, *widths], widths)))
        self.up = nn.LayerList([nn.Conv3DTranspose(2 * n, n, 2, 2) for n in widths[1::-1]])
        self.merge = nn.LayerList([block(2 * n, n) for n in widths[1::-1]])
        self.head = nn.Conv3D(width, classes, 1)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        skips = [self.down[0](x.reshape([-1, 1, *[self.side] * 3]))]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(paddle.concat([up(x), skips.pop()], 1))
        return self.head(x).mean((2, 3, 4))
