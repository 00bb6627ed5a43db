"""The imported models, the dataset and the loss of study.yaml."""

import torch
from torch import nn


class Bigram(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.table, self.head = nn.Embedding(tokens, 4), nn.Linear(4, tokens)

    def forward(self, ids):
        return self.head(self.table(ids))


class Scoring(Bigram):
    def forward(self, ids, labels):
        logits = super().forward(ids)
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Bag(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 4), nn.Linear(4, classes)

    def forward(self, ids, attention_mask):
        return self.head((self.table(ids) * attention_mask[..., None]).sum(1))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, point, scale):
        y = self.head(point)
        return y, y * scale


def loss(outputs, wanted):
    return ((outputs[0] - wanted) ** 2).mean() + (outputs[1] ** 2).mean()


def examples():
    def split(count, noise):
        fixed = torch.rand(count, 8, generator=torch.Generator().manual_seed(count))
        rows = (fixed + noise * torch.rand(count, 8)).numpy()
        return [{"point": x[:4], "scale": x[4:6], "wanted": x[6:]} for x in rows]

    class Noisy:
        def __iter__(self):
            return iter(split(20, 0.3))

    return {"train": Noisy(), "test": split(9, 0)}
