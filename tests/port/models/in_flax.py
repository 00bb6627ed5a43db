"""Three unlike models in Flax: two of `nnx`, and one of `linen`."""

import jax
import jax.numpy as jnp
from flax import linen, nnx


class EncoderBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 2 * width, rngs=rngs),
            nnx.gelu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(2 * width, width, rngs=rngs),
        )

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nnx.Module):
    def __init__(self, rngs, width=16):
        self.patches = nnx.Conv(3, width, (4, 4), strides=4, rngs=rngs)
        self.token = nnx.Param(jnp.zeros((1, 1, width)))
        self.positions = nnx.Param(jax.random.normal(rngs.params(), (1, 17, width)) * 0.02)
        self.blocks = nnx.List([EncoderBlock(width, rngs) for _ in range(3)])
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images):
        x = self.patches(images).reshape(len(images), -1, self.token.shape[-1])
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 0])


class ResidualBlock(linen.Module):
    features: int
    stride: int

    @linen.compact
    def __call__(self, x, train):
        y = linen.Conv(self.features, (3, 3), self.stride, use_bias=False)(x)
        y = linen.relu(linen.BatchNorm(not train, momentum=0.9)(y))
        y = linen.Conv(self.features, (3, 3), use_bias=False)(y)
        y = linen.BatchNorm(not train, momentum=0.9, scale_init=linen.initializers.zeros)(y)
        if x.shape[-1] != self.features:
            x = linen.Conv(self.features, (1, 1), self.stride, name="projection")(x)
        return linen.relu(x + y)


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.max_pool(linen.Conv(4, (3, 3))(x), (3, 3), (2, 2), "SAME")
        for features, stride in ((4, 1), (8, 2), (8, 1)):
            x = ResidualBlock(features, stride)(x, train)
        return linen.Dense(10)(x.mean((1, 2)))


class VAE(nnx.Module):
    """It draws in training only, and returns a dictionary."""

    def __init__(self, rngs):
        self.encoder = nnx.Conv(1, 4, (3, 3), strides=2, rngs=rngs)
        self.moments = nnx.Linear(64, 6, rngs=rngs)
        self.expand = nnx.Linear(3, 64, rngs=rngs)
        self.decoder = nnx.ConvTranspose(4, 1, (3, 3), strides=(2, 2), rngs=rngs)
        self.rngs, self.deterministic = rngs, False

    def __call__(self, x):
        x = nnx.elu(self.encoder(x)).reshape(len(x), -1)
        mean, log_variance = jnp.split(self.moments(x), 2, -1)
        z = mean
        if not self.deterministic:
            z += jnp.exp(log_variance / 2) * jax.random.normal(self.rngs.noise(), mean.shape)
        image = self.decoder(nnx.relu(self.expand(z)).reshape(-1, 4, 4, 4))
        return {"image": nnx.sigmoid(image), "log_variance": log_variance, "mean": mean}
