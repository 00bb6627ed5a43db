"""The models of in_torch.py, in nnx and in linen. `fault` plants one difference."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from arrays import W
from flax import nnx

ONE = ((1, 1), (1, 1))


class Block(nnx.Module):
    def __init__(self, fault, rngs):
        self.conv, self.fault = nnx.Conv(6, 6, (3, 3), rngs=rngs), fault
        epsilon, momentum = (
            1e-3 if fault == "epsilon" else 1e-5,
            0.99 if fault == "momentum" else 0.9,
        )
        self.bn = nnx.BatchNorm(6, epsilon=epsilon, momentum=momentum, rngs=rngs)

    def __call__(self, x):
        y = nnx.relu(self.bn(self.conv(x)))
        return y + (jax.lax.stop_gradient(x) if self.fault == "detach" else x)


class ConvNet(nnx.Module):
    def __init__(self, rngs, fault=""):
        self.entry = nnx.Conv(3, 6, (3, 3), 2, padding="SAME" if fault == "same" else 1, rngs=rngs)
        self.res, self.wide = Block(fault, rngs), nnx.Linear(72, 12, rngs=rngs)
        self.thin = nnx.Dropout(0.8 if fault == "keep_rate" else 0.2, rngs=rngs)
        self.mix, self.out = nnx.Linear(12, 12, rngs=rngs), nnx.Linear(12, 5, rngs=rngs)
        self.fault = fault

    def __call__(self, x):
        x = self.res(nnx.max_pool(self.entry(x), (3, 3), (2, 2), ONE))
        x = nnx.avg_pool(x, (3, 3), padding=ONE, count_include_pad=self.fault == "counted")
        x = nnx.max_pool(jax.image.resize(x, (len(x), 8, 10, 6), "bilinear"), (3, 3), (2, 2))
        x = nnx.gelu(self.wide(x.reshape(len(x), -1)), approximate=self.fault == "gelu")
        return self.out(jnp.tanh(self.mix(self.thin(x))))


class Layer(nn.Module):
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x):
        y, mask = nn.LayerNorm(1e-5)(x), nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadDotProductAttention(2)(y, mask=mask)
        y = nn.Dense(24)(nn.LayerNorm(self.epsilon, name="late")(x))
        return x + nn.Dense(16)(nn.silu(y))


class Transformer(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, ids):
        words = nn.Embed(30, 16)
        x = Layer()(words(ids) + nn.Embed(9, 16)(jnp.arange(ids.shape[1])))
        return words.attend(Layer(1e-6 if self.fault == "epsilon" else 1e-5, name="second")(x))


class TwoBiasGru(nn.GRUCell):
    """Flax's own cell has no recurrent bias for its two gates."""

    @nn.compact
    def __call__(self, h, x):
        (r, z, n), inner = (jnp.split(nn.Dense(3 * self.features)(e), 3, -1) for e in (x, h))
        r, z = nn.sigmoid(r + inner[0]), nn.sigmoid(z + inner[1])
        h = (1 - z) * jnp.tanh(n + r * inner[2]) + z * h
        return h, h


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Bidirectional(nn.RNN(nn.LSTMCell(5)), nn.RNN(nn.OptimizedLSTMCell(5)))(x)
        return nn.Dense(3)(nn.RNN(TwoBiasGru(7))(x)[:, -1])


class Decoder(nnx.Module):
    """Its first matrix is set by hand, as a conversion of weights would do it."""

    def __init__(self, rngs, fault=""):
        self.square = nnx.Linear(12, 12, use_bias=False, rngs=rngs)
        self.square.kernel[...] = W["square"] if fault == "transposed" else W["square"].T
        self.up = nnx.ConvTranspose(
            3, 4, (3, 3), (2, 2), padding="VALID", use_bias=False, rngs=rngs
        )
        self.up.kernel[...] = W["conv"].transpose(2, 3, 1, 0)[::-1, ::-1]

    def __call__(self, x):
        x = self.square(x).reshape(-1, 3, 2, 2).transpose(0, 2, 3, 1)
        return nnx.leaky_relu(self.up(x), 0.2)
