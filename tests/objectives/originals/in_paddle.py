import paddle
from paddle import nn


class Encoder(nn.Layer):
    def __init__(self, tokens, positions=12, rate=0.0):
        super().__init__()
        self.tokens = nn.Embedding(tokens, 8, padding_idx=0)
        self.positions = nn.Embedding(positions, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, rate, "gelu")

    def forward(self, ids, mask=None):
        length = ids.shape[1]
        x = self.tokens(ids) + self.positions(paddle.arange(length))
        if mask is None:
            return self.layer(x, paddle.triu(paddle.full([length, length], -1e9), 1))
        return self.layer(x, mask.unsqueeze([1, 2]) != 0)
