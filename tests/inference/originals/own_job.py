"""Models and losses as a user would write them."""

import torch
from torch import nn
from torch.nn import functional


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
