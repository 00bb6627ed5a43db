"""What only PyTorch's users write. Each is a port of `Two` in habits_paddle.py, or near it."""

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Two(nn.Module):
    def __init__(self, between=lambda model, x: x.tanh(), **extra):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(4, 6), nn.Linear(6, 3), between
        for name, each in extra.items():
            setattr(self, name, each)

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def in_place():
    def between(model, x):
        x.mul_(2)
        x[:, :3] = x[:, :3] / 2
        x[:, 3:] /= 2
        x.tanh_()
        return x.float()

    return Two(between)


def checkpointed():
    return Two(lambda model, x: checkpoint(torch.tanh, x, use_reentrant=True))


def through_numpy():
    class Outside(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.tanh(x.detach().numpy()))

    return Two(lambda model, x: model.outside(x), outside=Outside())


def drop_path(rate=0.25):
    def between(model, x):
        mask = x.new_empty(len(x), 1).bernoulli_(1 - rate)
        mask.div_(1 - rate)
        return x * mask if model.training else x

    return Two(between)


def without_gradients():
    model = Two()
    model.first.forward = torch.no_grad()(model.first.forward)
    return model


def hooked():
    def between(model, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / 2)
        return x.tanh()

    return Two(between)


def masked(is_wrong=False):
    model = Two(lambda model, x: x.tanh() * model.mask)
    model.register_buffer("mask", torch.tensor([1.0, 0, 1, 1, 1, is_wrong]))
    return model


def projected(seed):
    model = Two(lambda model, x: x.tanh() @ model.projection)
    model.register_buffer("projection", torch.randn(6, 6) * seed)
    return model


def normalised():
    model = Two()
    nn.utils.parametrizations.weight_norm(model.first)
    return model


def compiled_otherwise():
    class Sly(nn.Module):
        def forward(self, x):
            return x.sigmoid() if torch.compiler.is_compiling() else x.tanh()

    return Two(lambda model, x: model.sly(x), sly=Sly())


def packed():
    def between(model, x):
        lengths = [x.shape[1]] * len(x)
        return model.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0][0]

    return Two(between, lstm=nn.LSTM(6, 6))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 5) for _ in range(3))

    def forward(self, x):
        shares, y = self.gate(x).softmax(-1), x.new_zeros(*x.shape[:-1], 5)
        for number, expert in enumerate(self.experts):
            chosen = shares.argmax(-1) == number
            if chosen.any():
                y[chosen] = expert(x[chosen]) * shares[chosen][:, number, None]
        return y
