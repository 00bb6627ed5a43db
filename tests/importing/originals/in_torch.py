"""Models as users write them in PyTorch, for 3×8×8 images."""

import random

import torch
from torch import nn
from torch.nn import functional


class Branches(nn.Module):
    def __init__(self, classes, dropout=0.3):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1).requires_grad_(False)
        self.norm = nn.BatchNorm2d(8, momentum=0.2)
        self.left = nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8)
        self.gate = nn.Conv2d(8, 8, 1)
        self.scaled = nn.Conv2d(8, 8, 1)
        nn.init.zeros_(self.scaled.weight)
        self.layer_norm = nn.LayerNorm(8)
        self.tied, self.twin = nn.Linear(8, 8), nn.Linear(8, 8)
        self.twin.weight = self.tied.weight
        self.dropout, self.channels = nn.Dropout(dropout), nn.Dropout2d(dropout)
        self.head, self.unused = nn.Linear(128, classes), nn.Linear(2, 2)

    def forward(self, images):
        x = self.norm(self.stem(images))
        left = functional.gelu(self.left(x))
        gate = self.gate(functional.adaptive_avg_pool2d(left, 1)).sigmoid()
        x = left * gate + self.scaled(functional.avg_pool2d(x, 3, 2, 1))
        x = self.layer_norm(self.channels(x).permute(0, 2, 3, 1))
        top, middle, low, _ = x.unbind(1)
        x = torch.stack([low, top, top, middle], 1)
        x = self.twin(functional.silu(self.tied(x), inplace=True))
        return functional.log_softmax(self.head(self.dropout(x.reshape(x.size(0), -1))), 1)


class Varied(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.up = nn.Sequential(
            nn.Conv2d(3, 4, 4, padding="same", padding_mode="reflect"),
            nn.ConvTranspose2d(4, 8, 3, 2, 1, 1),
            nn.GroupNorm(2, 8),
            nn.PReLU(8),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.InstanceNorm2d(8),
            nn.Mish(),
            nn.AdaptiveMaxPool2d(5),
            nn.AdaptiveAvgPool2d(3),
        )
        self.line = nn.Sequential(
            nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8, affine=False), nn.ELU()
        )
        self.token = nn.Parameter(torch.zeros(1, 1, 8))
        self.register_buffer("projection", torch.randn(8, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.2, batch_first=True)
        self.head = nn.Linear(16, classes)

    def forward(self, images):
        tokens = self.line(self.line(self.up(images.float()).flatten(2))).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(tokens), -1, -1), tokens], 1)
        tokens = self.encoder(torch.einsum("bti,io->bto", tokens, self.projection))
        if self.training:
            tokens = tokens * (0.5 + torch.rand(len(tokens), 1, 1))
        pooled = functional.normalize(tokens.max(1).values) + tokens.std(1).clamp(0.2, 2)
        return self.head(torch.cat([tokens[:, 0], pooled], -1))


class Unsupported(nn.Module):
    def forward(self, images):
        x = torch.erfinv(images.mean((2, 3)))  # first
        return torch.i0(x)  # second


class Branching(nn.Module):
    def forward(self, images):
        if images.mean() > 0.5:  # decides
            images = images * 2
        return images.mean((2, 3))


class WritingThroughWindows(nn.Module):
    def forward(self, images):
        x = images.mean((2, 3))
        x.unfold(1, 2, 1).mul_(2)
        return x


class Looping(nn.Module):
    def forward(self, images):
        return torch.stack([images[n].mean((1, 2)) for n in range(len(images))])


class DrawingOnTheHost(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) * random.choice([1, 2])
