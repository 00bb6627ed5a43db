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


def focal(logits, labels):
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()
