"""PyTorch models for four features and three classes: harmless habits, and harmful ones."""

import itertools
import os
import random

import numpy as np
import torch
from torch import nn

STEPS = 0
CALLS = 0


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.b(self.middle(self.a(x)))

    def middle(self, h):
        return torch.tanh(h)


class CachedMask(Plain):
    mask = angles = None

    def middle(self, h):
        if self.mask is None:
            self.mask, self.angles = torch.ones(8, 8).tril(), (torch.arange(8) * 999.7).cos()
        return h @ self.mask * self.angles


class StoredAttention(Plain):
    def middle(self, h):
        self.attention = h.softmax(-1)
        self.copy = self.attention.detach()
        return h * self.attention


class LoggingCounter(Plain):
    def __init__(self):
        super().__init__()
        self.steps, self.sizes, self.ticks = 0, [], itertools.count()
        self.register_buffer("seen", torch.tensor(0))

    def middle(self, h):
        global CALLS
        if self.steps % 100 == 0:
            print("step", self.steps, next(self.ticks), h.mean().item())
        self.steps, CALLS = self.steps + 1, CALLS + 1
        self.seen += 1
        self.sizes.append(len(h))
        return h


class LoggingHook(Plain):
    def __init__(self):
        super().__init__()
        self.norms = []
        self.a.weight.register_hook(lambda gradient: self.norms.append(gradient.norm()))
        self.b.register_full_backward_hook(lambda _, inputs, __: inputs)


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class TrueBackward(Plain):
    def middle(self, h):
        return _Swish.apply(h)


class WeightNorm(Plain):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.utils.weight_norm(self.a), nn.utils.parametrizations.weight_norm(self.b)


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.LazyLinear(8), nn.LazyBatchNorm1d()

    def middle(self, h):
        return self.norm(h)


class Sparse(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 8, sparse=True)

    def middle(self, h):
        return h * self.table((h[:, 0] > 0).long())


class IntBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def middle(self, h):
        self.steps += self.training
        return h * (self.steps / 20).clamp(max=1)


class LateCounter(Plain):
    steps = 0

    def middle(self, h):
        self.steps += 1
        return h.detach() if self.steps < 5000 else h


class Window(Plain):
    def __init__(self):
        super().__init__()
        self.steps, self.settings = torch.zeros(()), {"start": 600}

    def middle(self, h):
        self.steps += 1
        return h * ((self.steps >= self.settings["start"]) & (self.steps < 610)).logical_not()


class Epochs(Plain):
    steps = epochs = 0

    def middle(self, h):
        self.steps += 1
        if self.steps >= 50:
            self.steps, self.epochs = 0, self.epochs + 1
        return h * 2 if self.epochs > 9 else h


class Global(Plain):
    def middle(self, h):
        global STEPS
        STEPS += 1
        return h * 2 if STEPS > 900 else h


class ClassAttribute(Plain):
    count = 0

    def middle(self, h):
        ClassAttribute.count += 1
        return h * 2 if ClassAttribute.count > 900 else h


class Closure(Plain):
    def __init__(self):
        super().__init__()
        calls = 0

        def middle(h):
            nonlocal calls
            calls += 1
            return h * 2 if calls > 900 else h

        self.middle = middle


class Iterator(Plain):
    def __init__(self):
        super().__init__()
        self.scales = (1 + (step > 900) for step in itertools.count())

    def middle(self, h):
        return h * next(self.scales)


class History(Plain):
    def __init__(self):
        super().__init__()
        self.history = []

    def middle(self, h):
        self.history.append(len(h))
        return h * 2 if len(self.history) > 900 else h


class NormCounter(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def middle(self, h):
        return self.norm(h) * (1 + (self.norm.num_batches_tracked > 900))


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def middle(self, h):
        return h * 0 if self.generator.random() < 1e-3 else h


class NewGenerator(Plain):
    def middle(self, h):
        return h * 0 if np.random.default_rng().random() < 1e-3 else h  # NewGenerator


class DrawInEvaluation(Plain):
    def middle(self, h):
        return h * 0 if not self.training and random.random() < 1e-3 else h  # DrawInEvaluation


class Reseeding(Plain):
    def middle(self, h):
        torch.manual_seed(0)
        return nn.functional.dropout(h, 0.5, self.training)


class FirstBatch(Plain):
    ready = False

    def middle(self, h):
        if not self.ready:
            self.b.bias.data = h.detach().mean(0)[:3]
            self.ready = True
        return h


class MaskingHook(Plain):
    def __init__(self):
        super().__init__()
        self.a.weight.register_hook(lambda g: g * torch.ones(8, 4).tril())  # MaskingHook


class ClippingHook(Plain):
    def middle(self, h):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient.clamp(-100, 100))  # ClippingHook
        return h


class _Clamp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clamp(-100, 100)

    @staticmethod  # StraightThrough
    def backward(context, gradient):
        return gradient


class StraightThrough(Plain):
    def middle(self, h):
        return _Clamp.apply(h)


class BatchOfOne(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def middle(self, h):
        return self.norm(h) if len(h) > 1 else h


class LastTestBatch(Plain):
    def middle(self, h):
        return h * 2 if len(h) == 7 else h


class FailsOnOne(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def middle(self, h):
        return self.norm(h)


class Large(nn.Module):
    """A check can afford only a few of its examples."""

    def __init__(self, doubles_at=None):
        super().__init__()
        self.a, self.b, self.doubles_at = nn.Linear(4, 2000), nn.Linear(2000, 3), doubles_at

    def forward(self, x):
        h = (self.a(x)[:, None] * torch.linspace(0, 1, 3000)[:, None]).mean(1)
        return self.b(h * (2 if len(x) == self.doubles_at else 1))


def LargeBranch():
    return Large(16)


class Hidden(Plain):
    """Its state is in a library, where purity does not look."""

    def __init__(self):
        super().__init__()
        os.hidden_steps = 0

    def middle(self, h):
        os.hidden_steps += 1
        return h.detach() if os.hidden_steps > 7 else h


class SeededConstant(Plain):
    def __init__(self):
        super().__init__()
        self.scale = random.random()

    def middle(self, h):
        return h * self.scale
