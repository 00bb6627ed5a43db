"""A file that sets a seed at its top, which version 0.2 let take over the lowest seed."""

import paddle
from paddle import nn

paddle.seed(1)


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
