"""The models of in_torch.py, in Flax."""

import jax
import jax.numpy as jnp
from flax import linen as nn


class Lstm(nn.Module):
    classes: int
    steps: int
    inputs: int
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, self.steps, self.inputs)
        for _ in range(2):
            x = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(self.width)) for _ in range(2)))(x)
        return nn.Dense(self.classes)(x.mean(1))


class UNet(nn.Module):
    classes: int
    side: int
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def block(x: jax.Array, outputs: int) -> jax.Array:
            for _ in range(2):
                x = nn.relu(nn.BatchNorm(not train)(nn.Conv(outputs, (3, 3, 3))(x)))
            return x

        cube, skips = (2, 2, 2), [block(x.reshape(-1, *[self.side] * 3, 1), self.width)]
        for channels in (2 * self.width, 4 * self.width):
            skips.append(block(nn.max_pool(skips[-1], cube, cube), channels))
        x = skips.pop()
        for channels in (2 * self.width, self.width):
            x = jnp.concatenate([nn.ConvTranspose(channels, cube, cube)(x), skips.pop()], -1)
            x = block(x, channels)
        return nn.Conv(self.classes, (1, 1, 1))(x).mean((1, 2, 3))
