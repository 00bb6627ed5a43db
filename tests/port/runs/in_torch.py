"""The PyTorch models and the loss of study.yaml."""

import torch
from torch import nn


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.top = nn.Sequential(nn.Conv2d(4, 6, 3, 2, bias=False), nn.BatchNorm2d(6), nn.ReLU())

    def forward(self, images):
        return self.top(torch.tanh(self.norm(self.stem(images))))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(300, 4), nn.LSTM(4, 5, batch_first=True)

    def forward(self, ids, attention_mask):
        return self.lstm(self.table(ids))[0]


class Tokens(nn.Module):
    """A graph spells out its class token's repeat, and its transposed convolution's bias."""

    def __init__(self):
        super().__init__()
        self.up, self.token = nn.ConvTranspose2d(3, 4, 2, 2), nn.Parameter(torch.randn(4))
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        x = self.up(images).tanh().flatten(2).mT
        x = torch.cat([self.token.expand(len(x), 1, -1), x], 1)
        return self.head((x * x[:, :1]).mean(1))


def focal(logits, labels):
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()
