"""Datasets, models and losses as a user would write them."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def baskets(count, seed):
    random = np.random.default_rng(seed)
    for number in range(count):
        items = random.integers(1, 9, 1 + number % 5)
        extra = random.normal(size=3).astype(np.float32)
        yield {"item ids": items, "extra": extra, "steps": items[::-1], "price": items.sum() / 9}


def shop():
    return {"train": list(baskets(32, 0)), "test": list(baskets(10, 1))}


def other_shop():
    return list(baskets(7, 2))


def unpriced():
    return [{"item ids": each["item ids"], "extra": each["extra"]} for each in baskets(3, 2)]


class Pricer(nn.Module):
    """It is given the price, which only its loss needs."""

    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(9, 4), nn.Linear(7, 3)

    def forward(self, items, length, extra, price):
        mean = (self.items(items) * (items > 0)[..., None]).sum(1) / length[:, None]
        y = self.head(torch.cat([mean, extra], 1))
        return {"price": y[:, 0], "spread": y[:, 1:], "loss": (y[:, 0] - price).square().mean()}


def worst(outputs, price):
    return (outputs["price"] - price).abs().max()


class Bigram(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.table = nn.Embedding(tokens, tokens)

    def forward(self, ids, targets=None):
        logits = self.table(ids)
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def hinge(scores, label):
    return (1 - scores * (2 * functional.one_hot(label, 3) - 1)).relu().mean()


def tied_gpt(tokens):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": tokens}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, use_cache=False))
