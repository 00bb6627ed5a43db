import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, tokens, positions=12, rate=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, 8), nn.Embedding(positions, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, rate, "gelu", batch_first=True)

    def forward(self, ids, mask=None):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.layer(x, src_key_padding_mask=None if mask is None else mask == 0)
