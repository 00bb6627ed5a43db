"""PyTorch models that version 0.2 imported."""

import torch
from torch import nn
from torch.nn import functional


class Normalising(nn.Module):
    """It takes 1×8×8 images, and keeps a section in float32."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(64, 16), nn.Linear(16, 3)

    def forward(self, images):
        x = (self.first(images.flatten(1)) * 900).float()
        return self.head(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Decoder(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, 8), nn.Embedding(8, 8)
        self.norm, self.joined = nn.LayerNorm(8), nn.Linear(8, 24)
        self.head = nn.Linear(8, vocabulary)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]).expand_as(ids))
        heads = (each[:, None] for each in self.joined(self.norm(x)).chunk(3, -1))
        return self.head(x + functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0])
