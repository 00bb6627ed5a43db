"""Habits of Flax models that a port must keep."""

from flax import linen, nnx


class Seeded(nnx.Module):
    """Starts the same every time, as a trained model would."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body, self.head = nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(x)))


class Compact(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        for width in (4, 8):
            x = linen.relu(linen.Conv(width, (3, 3))(x))
            x = linen.avg_pool(x, (2, 2), strides=(2, 2))
        x = linen.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return linen.Dense(3)(x)


class Attending(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        layer = linen.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=not train)
        return x + layer(x, mask=linen.make_causal_mask(x[..., 0]))
