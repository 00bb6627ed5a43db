"""Paddle models for four features and three classes: harmless habits, and harmful ones."""

import os
import random

import paddle
from paddle import nn


class Plain(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.b(self.middle(self.a(x)))

    def middle(self, h):
        return paddle.tanh(h)


class CachedMask(Plain):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def middle(self, h):
        if "mask" not in self.cache:
            self.cache["mask"] = paddle.full([8], 0.5, h.dtype)
        return h * self.cache["mask"]


class StoredAttention(Plain):
    def middle(self, h):
        self.attention = nn.functional.softmax(h)
        return h * self.attention


class LoggingCounter(Plain):
    steps = 0

    def middle(self, h):
        self.steps += 1
        return h


class LoggingHook(Plain):
    def __init__(self):
        super().__init__()
        self.norms = []
        self.a.weight.register_hook(lambda gradient: self.norms.append(gradient.norm()))


class Sparse(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 8, sparse=True)

    def middle(self, h):
        return h * self.table((h[:, 0] > 0).astype("int64"))


class LateCounter(Plain):
    steps = 0

    def middle(self, h):
        self.steps += 1
        return h * 2 if self.steps > 5000 else h


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = random.Random(0)

    def middle(self, h):
        return h * 0 if self.generator.random() < 1e-3 else h


class MaskingHook(Plain):
    def __init__(self):
        super().__init__()
        self.a.weight.register_hook(lambda g: g * paddle.ones([4, 8]).tril())  # MaskingHook


class ClippingHook(Plain):
    def __init__(self):
        super().__init__()
        self.a.weight.register_hook(lambda gradient: gradient.clip(-100, 100))  # ClippingHook


class BatchOfOne(Plain):
    def middle(self, h):
        return h * 2 if h.shape[0] > 1 else h


class Hidden(Plain):
    """Its state is in a library, where purity does not look."""

    def __init__(self):
        super().__init__()
        os.hidden_steps = 0

    def middle(self, h):
        os.hidden_steps += 1
        return h * 2 if os.hidden_steps > 7 else h


class Large(nn.Layer):
    """A check can afford only a few of its examples."""

    def __init__(self, doubles_at=None):
        super().__init__()
        self.a, self.b, self.doubles_at = nn.Linear(4, 2000), nn.Linear(2000, 3), doubles_at

    def forward(self, x):
        h = (self.a(x).unsqueeze(1) * paddle.ones([3000, 1], x.dtype)).mean(1)
        return self.b(h * (2 if x.shape[0] == self.doubles_at else 1))


def LargeBranch():
    return Large(16)


class SeededConstant(Plain):
    def __init__(self):
        super().__init__()
        self.scale = random.randrange(1, 1000) / 1024

    def middle(self, h):
        return h * self.scale
