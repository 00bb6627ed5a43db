"""Paddle models that version 0.2 imported, for 1×8×8 images."""

import paddle
from paddle import nn


class Sound(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4)
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(144, 3)

    def forward(self, images):
        return self.head(self.dropout(paddle.tanh(self.norm(self.conv(images))).flatten(1)))


class Counting(Sound):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, images):
        self.steps += self.training
        return super().forward(images) * min(1.0, (1 + self.steps) / 20)
