import keras
from keras import layers, ops


class Encoder(keras.Model):
    def __init__(self, tokens, positions=12, rate=0.0):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(tokens, 8), layers.Embedding(positions, 8)
        self.attention = layers.MultiHeadAttention(2, 4, dropout=rate)
        self.norm = layers.LayerNormalization()

    def call(self, ids, padding_mask=None):
        x = self.tokens(ids) + self.positions(ops.arange(ids.shape[1]))
        if padding_mask is None:
            return self.norm(x + self.attention(x, x, use_causal_mask=True))
        return self.norm(x + self.attention(x, x, attention_mask=padding_mask[:, None] > 0))
