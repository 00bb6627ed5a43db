"""Habits of Flax models that a port must keep."""

from flax import linen, nnx


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.RNN(nnx.LSTMCell(4, 6, rngs=rngs))
        self.second = nnx.RNN(nnx.GRUCell(6, 6, rngs=rngs))
        self.head = nnx.Linear(6, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.second(self.first(x))[:, -1])


class Compact(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        for width in (4, 8):
            x = linen.relu(linen.Conv(width, (3, 3))(x))
            x = linen.avg_pool(x, (2, 2), strides=(2, 2))
        x = linen.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return linen.Dense(3)(x)
