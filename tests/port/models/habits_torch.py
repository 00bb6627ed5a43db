"""Habits of PyTorch models that a port must keep, or refuse."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("class", nn.Linear(4, 4))
        self.add_module('a"); import os #', nn.Linear(4, 4))
        self.add_module("größe 2\n", nn.Linear(4, 4))
        self.layers = nn.ModuleDict({"x-y": nn.Linear(4, 4), "x_y": nn.Linear(4, 4)})
        self.weights = nn.Parameter(torch.rand(4))
        self.name = nn.Linear(4, 2)

    def forward(self, x):
        for layer in (*list(self.children())[:3], *self.layers.values()):
            x = layer(x).tanh()
        return {'it\'s "so"\n': self.name(x * self.weights)}


OddNames.__name__ = 'Odd """ names'


class Centred(nn.Module):
    """Keeps a running mean of its own, and has a second head in training."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.auxiliary = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 2)
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        x = self.body(x)
        if self.training:
            self.centre.mul_(0.9).add_(0.1 * x.detach().mean(0))
        x = F.softplus(x - self.centre)
        return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)


class Rotary(nn.Module):
    """A Llama's block: RMS norms, rotary positions, shared keys and a gate."""

    def __init__(self, width=16, heads=4):
        super().__init__()
        self.heads, self.embed = heads, nn.Embedding(30, width)
        self.norm, self.query = nn.RMSNorm(width), nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, width, bias=False)
        self.gate, self.up = nn.Linear(width, 32), nn.Linear(width, 32)
        self.down = nn.Linear(32, width)
        self.register_buffer("rates", 100 ** -torch.arange(0, 1, 0.5), persistent=False)

    def turned(self, x):
        angles = torch.arange(x.shape[2])[:, None] * self.rates
        angles = torch.cat([angles, angles], -1)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, ids):
        x = self.embed(ids)
        (batch, length, width), y = x.shape, self.norm(x)
        q = self.query(y).view(batch, length, self.heads, -1).transpose(1, 2)
        k, v = self.key_value(y).view(batch, length, 2, 2, -1).permute(2, 0, 3, 1, 4)
        k, v = self.turned(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        rate = 0.1 * self.training
        y = F.scaled_dot_product_attention(self.turned(q), k, v, dropout_p=rate, is_causal=True)
        x = x + y.transpose(1, 2).reshape(batch, length, width)
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Translator(nn.Module):
    """Hands one GRU's state to another, which reads the target one step behind."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx=0)
        self.encoder = nn.GRU(8, 8, batch_first=True)
        self.decoder = nn.GRU(8, 8, batch_first=True)
        self.out = nn.Linear(8, 20)

    def forward(self, source, target):
        _, state = self.encoder(self.embed(source))
        shifted = target.new_zeros(target.shape)
        shifted[:, 1:] = target[:, :-1]
        y, _ = self.decoder(self.embed(shifted) * math.sqrt(8), state)
        return self.out(F.dropout(y, 0.2, training=True))


class Volume(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(2, 4, 3, padding=1, padding_mode="reflect")
        self.norm, self.act = nn.InstanceNorm3d(4, affine=True), nn.PReLU(4)
        self.drop = nn.Dropout3d(0.1)
        self.line = nn.Conv1d(4, 4, 3, dilation=2, padding=2, groups=2)

    def forward(self, x):
        x = F.avg_pool3d(self.drop(self.act(self.norm(self.conv(x)))), 2)
        return F.log_softmax(self.line(x.flatten(2)).amax(-1), -1)


class Upscaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, 12, 3), nn.LeakyReLU(0.2), nn.PixelShuffle(2)
        )

    def forward(self, x):
        return (self.body(x) + F.interpolate(x, scale_factor=2, mode="bilinear")).clamp(0, 1)


class Patches(nn.Module):
    """Takes any size, but in a way that cannot be written for any size."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        x = self.conv(x)
        while x.shape[-1] > 4:
            x = F.max_pool2d(x, 2).tanh()
        return x.mean((2, 3))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        return torch.fft.rfft(self.inner(x)).abs()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(16, 4, bias=False) for _ in range(3))

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT / 2).softmax(-1) @ self.value(x)


class Experts(nn.Module):
    """Joins a list of heads, gates a list of experts, and returns its own smoothed loss."""

    def __init__(self):
        super().__init__()
        self.embed, self.gate = nn.Embedding(20, 16), nn.Linear(16, 3)
        self.heads = nn.ModuleList(Head() for _ in range(4))
        self.experts = nn.ModuleList(nn.Linear(16, 20) for _ in range(3))

    def forward(self, ids, labels):
        x = self.embed(ids)
        x = x + torch.cat([head(x) for head in self.heads], -1)
        x = (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)
        scores = self.gate(x)
        largest, index = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(-1, index, largest.softmax(-1))
        logits = (torch.stack([each(x) for each in self.experts], -1) * gates[:, :, None]).sum(-1)
        loss = F.cross_entropy(logits.mT, labels, ignore_index=0, label_smoothing=0.1)
        return logits, loss


class Sentences(nn.Module):
    """Takes a maximum over the whole text in two ways. A repeated word makes a tie."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(6, 8), nn.Linear(20, 2)
        self.convs = nn.ModuleList(nn.Conv2d(1, 4, (size, 8)) for size in (1, 2, 3))

    def forward(self, ids):
        x = self.embed(ids)
        maps = [conv(x[:, None]).squeeze(3) for conv in self.convs]
        pooled = torch.cat([F.max_pool1d(y, y.shape[2]).squeeze(2) for y in maps], 1)
        return self.out(torch.cat([pooled, x.max(1).values], 1))


class Stylist(nn.Module):
    """Pads from inside, has norms without a scale, and a kernel that is computed."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="replicate"),
            nn.InstanceNorm2d(4),
            nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3)),
            nn.GroupNorm(2, 6, affine=False),
            nn.Conv2d(6, 2, 3, padding=1, padding_mode="circular"),
            nn.LayerNorm([2, 4, 4]),
        )

    def forward(self, x):
        return self.body(x)


class Windows(nn.Module):
    """Shuffles its pixels into windows before a linear layer, as Swin does."""

    def __init__(self):
        super().__init__()
        self.conv, self.inner = nn.Conv2d(3, 6, 1), nn.Linear(6, 5)

    def forward(self, x):
        x = self.conv(x).permute(0, 2, 3, 1).reshape(-1, 2, 3, 2, 3, 6).transpose(2, 3)
        return self.inner(x.reshape(-1, 9, 6)).softmax(1).reshape(-1, 4, 9, 5)[:, :, 0]


class Gated(nn.Module):
    """Its gate starts at zero, where a norm, a deviation and a size have no derivative."""

    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(4, 6), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        x = self.inner(x)
        y = x * self.gate
        spread, mean = torch.std_mean(y, 1, correction=0, keepdim=True)
        sizes = y.norm(dim=1, keepdim=True) + y.std(1, keepdim=True) + y.abs() + spread
        return x + mean + sizes + F.normalize(y, eps=0.1)
