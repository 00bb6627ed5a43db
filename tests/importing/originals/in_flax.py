"""Flax models as users write them. `CASES` has each one's input shape, and perhaps a loss."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax


class Convolutional(nnx.Module):
    def __init__(self, classes=3, *, rngs):
        self.conv = nnx.Conv(3, 4, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (3, 3), strides=(2, 2), rngs=rngs)
        self.grouped = nnx.Conv(4, 4, (2, 2), feature_group_count=2, kernel_dilation=2, rngs=rngs)
        self.groups = nnx.GroupNorm(4, 2, rngs=rngs)
        self.pool = partial(nnx.avg_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4, classes, rngs=rngs)

    def __call__(self, x):
        x = self.up(nnx.relu(self.norm(self.conv(x))))
        x = nnx.max_pool(nnx.gelu(self.groups(self.grouped(x))), (2, 2), (2, 2))
        return self.head(self.drop(self.pool(nnx.silu(self.norm(x))).mean((1, 2))))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(x.shape[-1], (3, 3), use_bias=False, dtype=jnp.float32)(x)
        return nn.relu(x + nn.BatchNorm(use_running_average=not train)(y))


class Residual(nn.Module):
    classes: int = 3

    @nn.compact
    def __call__(self, x, train: bool):
        x = nn.remat(Block, static_argnums=(2,))()(Block()(x, train), train)
        x = nn.Dropout(0.5, broadcast_dims=(1, 2), deterministic=not train)(x)
        x = nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        if train:
            x = x + nn.Dense(x.shape[-1], name="auxiliary")(x)
        self.sow("losses", "size", x.sum())
        return nn.Dense(self.classes, name="head")(jnp.tanh(x.astype(jnp.float32)))


class OtherRanks(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.max_pool(nn.Conv(2, (2, 2, 2), padding="VALID")(x), (2, 1, 2), padding="SAME")
        y = nn.ConvTranspose(2, (2, 2, 2), (2, 1, 2), transpose_kernel=True)(y).reshape(
            len(x), -1, 4
        )
        y = nn.Conv(3, (3,), padding="CAUSAL")(nn.Conv(3, (3,), padding="CIRCULAR")(y))
        y = nn.avg_pool(y, (3,), (2,), "SAME", count_include_pad=False)
        return nn.InstanceNorm()(nn.ConvTranspose(2, (4,), (3,), "VALID")(nn.PReLU()(y)))[:, 1]


class Transformer(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x):
        ids = jnp.abs(x * 2).astype(jnp.int32)
        table, mask = nn.Embed(20, 8), nn.make_attention_mask(ids > 0, ids > 0)
        attention = partial(nn.MultiHeadDotProductAttention, 2, deterministic=self.deterministic)
        h = table(ids) + self.param("places", nn.initializers.normal(), (x.shape[1], 8))
        h = h + attention()(nn.LayerNorm()(h), mask=mask)
        h = h + attention(dropout_rate=0.25, broadcast_dropout=False)(h, mask=mask)
        h = h + attention()(nn.RMSNorm()(h), mask=nn.make_causal_mask(ids))
        return table.attend(nn.gelu(h, approximate=False))[:, -1]


class Attending(nnx.Module):
    def __init__(self, rngs):
        attention = partial(nnx.MultiHeadAttention, 2, 4, decode=False, rngs=rngs)
        self.plain, self.dropping = attention(), attention(dropout_rate=0.5)
        self.norm = nnx.LayerNorm(4, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = self.plain(self.norm(x), mask=(x[..., 0] > 0)[:, None, None, :], is_causal=True)
        return self.dropping(x).sum(1)


class RecurrentLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        lengths = (x[..., 0] > 0).sum(1)
        both = nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.GRUCell(3)))
        x = nn.RNN(nn.SimpleCell(3))(both(x, seq_lengths=lengths))
        (c, h), y = nn.RNN(nn.OptimizedLSTMCell(2), return_carry=True)(x, seq_lengths=lengths)
        return c + 2 * h + y.mean(1)


class RecurrentNnx(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs), reverse=True)
        self.second = nnx.RNN(nnx.GRUCell(3, 3, rngs=rngs), time_major=True)
        self.third = nnx.RNN(nnx.OptimizedLSTMCell(3, 3, rngs=rngs))
        self.unusual = nnx.RNN(nnx.SimpleCell(3, 3, residual=True, rngs=rngs))

    def __call__(self, x):
        x = self.second(self.first(x).swapaxes(0, 1), initial_carry=x[:, 0, :3]).swapaxes(0, 1)
        return self.unusual(self.third(x, initial_carry=(x[:, 0], x[:, 1])))[:, -1]


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.drop(jnp.tanh(self.linear(x)))


class Transformed(nnx.Module):
    """Layers under scan, jit, remat and vmap, a tied weight and a frozen one."""

    def __init__(self, rngs):
        self.stack = nnx.vmap(Layer)(rngs.fork(split=3))
        self.one, self.tied, self.frozen = Layer(rngs), Layer(rngs), Layer(rngs)
        self.tied.linear.kernel = self.one.linear.kernel
        self.table = jnp.linspace(0, 1, 4)

    def __call__(self, x, rngs):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)
        x = nnx.remat(Layer.__call__)(self.tied, nnx.jit(Layer.__call__)(self.one, x))
        keys = jax.random.split(rngs.noise(), len(x))
        noise = jax.vmap(lambda key: jax.random.normal(key, (4,)))(keys)
        x = jax.vmap(self.one.linear)(x + noise) * jax.random.uniform(rngs(), x.shape, minval=0.5)
        return x + lax.stop_gradient(self.frozen.linear(x)) * self.table


class SharedKey(nn.Module):
    @nn.compact
    def __call__(self, x):
        key, fixed = self.make_rng("noise"), jax.random.normal(jax.random.key(1), (4,))
        first, again = (jax.random.bernoulli(key, 0.5, x.shape) for _ in range(2))
        return nn.Dense(4)(x * first) * again + fixed


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.training = nnx.Linear(4, 4, rngs=rngs), True
        self.average, self.steps = nnx.BatchStat(jnp.zeros(4)), nnx.Variable(jnp.array(0))
        self.order = nnx.Variable(jnp.array([2, 0, 1, 3]))

    def __call__(self, x):
        x = self.linear(x)[:, self.order[...]]
        self.sow(nnx.Intermediate, "seen", x)
        if self.training:
            self.steps[...] += 1
            self.average[...] = 0.9 * self.average[...] + 0.1 * x.mean(0)
        return (x - self.average[...]) * jnp.minimum(1, (self.steps[...] + 1) / 10)


class Spectral(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        calls = self.variable("counters", "calls", lambda: jnp.zeros((), jnp.int32))
        if self.is_mutable_collection("counters") and not self.is_initializing():
            calls.value += 1
        x = nn.SpectralNorm(nn.Dense(4))(x, update_stats=training)
        return nn.WeightNorm(nn.Dense(4))(x) / (1 + calls.value)


def bound():
    module = nn.Dense(4)
    return module.bind({"params": {"kernel": jnp.eye(4), "bias": jnp.ones(4)}})


def computing(function):
    """Make a model that joins all that the function gives for its scaled input."""

    class Computing(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))

        def __call__(self, x):
            ys = [y.reshape(len(x), -1) for y in function(x * self.scale[...])]
            return jnp.concatenate([y.astype(x.dtype) for y in ys], 1)

    return Computing


def ids_of(x, low, count):
    return jnp.abs(lax.stop_gradient(x) * 4 + 0.3).astype(jnp.int32) % count + low


@computing
def elementwise(x):
    a, b, ids = x[:, 0], x[:, 1], ids_of(x, -4, 9)
    names = "relu6 elu selu celu leaky_relu softplus log_sigmoid hard_tanh hard_swish mish glu"
    yield from (getattr(jax.nn, name)(x) for name in [*names.split(), "soft_sign", "standardize"])
    names = "abs sign expm1 exp2 sin tan arctan sinh cosh arcsinh square negative nan_to_num"
    yield from (getattr(jnp, name)(x / 3) for name in names.split())
    yield from (jnp.maximum(a, b), jnp.minimum(a, 0), jnp.clip(x, -0.5, 0.5), jnp.logaddexp(a, b))
    yield from (jnp.arctan2(a, b + 0.1), (jnp.abs(a) + 1) ** b, x**3, jnp.arctanh(x / 9))
    yield from (jnp.floor(x + 0.1), jnp.round(x + 0.1), (x + 0.1) % 0.7, lax.clamp(-0.5, x, 0.5))
    yield from (ids // 2, ids % 3, ids**2, ids & 5, ids ^ 3, (a > 0) ^ (b > 0), ~(a > 0) | (b > 0))
    yield from (ids * 1_000_000_007 % 11, x / (jnp.abs(x) + jnp.finfo(x.dtype).eps * 1e7))


@computing
def arranging(x):
    yield from (x.max(1), x.min((1, 2)), x.prod(2), x.var(1), (x > 0).any(1), x.argmax(2))
    yield from (x.argmin(1), jnp.cumsum(x, 1), jnp.cumprod(x, 2), lax.cumsum(x, 2, reverse=True))
    yield from (jnp.sort(x, 1), jnp.argsort(x, descending=True), *lax.top_k(x, 2))
    yield from (jnp.flip(x, 1), jnp.roll(x, 1, 2), jnp.tile(x, (1, 2, 1)), jnp.repeat(x, 2, 1))
    yield from (
        jnp.pad(x, ((0, 0), (1, 2), (2, 0)), mode) for mode in ("constant", "reflect", "edge")
    )
    yield from (lax.pad(x, 1.0, ((0, 0, 0), (1, -1, 1), (0, 0, 2))), x[:, ::-2, 1::2], jnp.tril(x))
    yield from (*jnp.split(x, [1], 2), jnp.stack([x, -x], 2), jnp.einsum("bij,bkj->bik", x, x))
    yield from (jax.nn.logsumexp(x, 1), jax.nn.softmax(x, 1), jax.nn.log_softmax(x), jnp.diff(x))
    yield from (jax.nn.softmax(x, where=np.arange(4) > 0), jnp.linalg.norm(x + 0.1, axis=1))
    for method in ("nearest", "bilinear", "cubic"):
        yield jax.image.resize(x, (len(x), 7, 3), method)
    state, ys = lax.scan(lambda h, row: (h * row + 1, h), x[:, 0], x.swapaxes(0, 1), reverse=True)
    yield from (state, ys.swapaxes(0, 1), lax.fori_loop(0, 3, lambda n, h: h + x[:, n], state))
    yield lax.cond(True, jnp.sin, jnp.cos, x)


@computing
def indexing(x):
    ids, wild, rows = (
        ids_of(x[..., 0], -2, 5),
        ids_of(x[..., 1], -1, 8),
        jnp.arange(len(x))[:, None],
    )
    yield from (x[rows, ids], x[:, [0, 2], [1, 3]], jnp.take_along_axis(x, ids[..., None], 1))
    yield from (x.at[:, 1].set(0), x.at[:, 1:3, ::2].add(x[:, :2, :2]), x.at[rows, ids].add(x))
    yield from (jax.nn.one_hot(wild, 4), jnp.linspace(0, 1, 5)[ids], x.at[:, 0].multiply(2))

    def each(x, ids, wild):
        yield from (x[ids], x[ids, ids % 4], x.at[wild].get(mode="fill", fill_value=2))
        yield from (jnp.take(x, wild, 1, mode="clip"), jax.ops.segment_sum(x, wild, 4))
        yield from (jnp.maximum(jax.ops.segment_max(x, wild, 4), -9), x.at[wild].min(-x))
        yield from (x.at[wild[0]].set(x[0] * 2), lax.dynamic_slice(x, (wild[0], 1), (2, 2)))
        yield lax.dynamic_update_slice(x, x[:2, :3] * 2, (wild[0], wild[1]))

    yield from jax.vmap(lambda *own: list(each(*own)))(x, ids, wild)
    yield lax.dynamic_update_slice(x, 2 * x[:, :2], (0, 1, 0))


@computing
def flat_graphs(x):
    """The graphs of a batch are joined into one, as jraph does it."""
    ids = (ids_of(x[..., 0], 0, 5) + 5 * jnp.arange(len(x))[:, None]).ravel()
    nodes = x.reshape(-1, 4)
    yield jax.ops.segment_sum(nodes[ids] * nodes, ids, len(nodes))


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))
true_gradient = computing(lambda x: [cube(x)])


class Scores(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, x):
        return self.linear(x)


with_losses = with_ctc = Scores


def losses(logits, ids):
    mask, hot = ids > 0, jax.nn.one_hot(ids, 5)
    terms = optax.softmax_cross_entropy_with_integer_labels(logits, ids)
    terms += optax.softmax_cross_entropy(logits, optax.smooth_labels(hot, 0.1))
    terms += optax.cosine_distance(logits + 0.1, hot)
    for each in (optax.sigmoid_binary_cross_entropy, optax.huber_loss, optax.sigmoid_focal_loss):
        terms += each(logits, hot).mean(-1)
    return (terms * mask).sum() / mask.sum() + optax.l2_loss(logits).sum() / len(ids)


def ctc(logits, ids):
    unread = jnp.arange(6) > 3 + ids[:, :1] % 3
    unused = jnp.arange(2) > ids[:, 1:2] % 2
    return optax.ctc_loss(logits, unread * 1.0, ids[:, 2:4] % 4 + 1, unused * 1.0).mean()


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -100, 100),))
false_gradient = computing(lambda x: [clipping(x)])


class Unsupported(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jax.scipy.special.digamma(nn.Dense(4)(x) + 9)
        x = lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, lax.stop_gradient(x))
        x = x + jax.random.randint(self.make_rng("noise"), x.shape, 0, 3)
        return nn.Dense(4, dtype=jnp.bfloat16)(x).astype(jnp.float32)


@computing
def branching(x):
    yield x if x.sum() > 0 else -x


@computing
def drawing_on_the_host(x):
    yield x * np.random.rand()


class ReusedKey(nnx.Module):
    def __call__(self, x, key):
        return x * jax.random.normal(key, x.shape) + jax.random.uniform(key, x.shape)


class Counting(Scores):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return self.linear(x) * (2 if self.calls > 500 else 1)


class Remembering(nnx.Module):
    def __init__(self):
        self.last = jnp.zeros(4)

    def __call__(self, x):
        self.last = self.last + x.mean(0)
        return x + self.last


class FromData(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x - self.param("centre", lambda _: x.mean(0))


def not_a_module():
    return jnp.tanh


IMAGE, SEQUENCE, ROW = [(8, 8, 3)], [(5, 4)], [(4,)]
CASES = {
    **dict.fromkeys(("Convolutional", "Residual"), IMAGE),
    "OtherRanks": [(3, 3, 3, 2)],
    "Transformer": [(5,)],
    **dict.fromkeys(("Attending", "RecurrentLinen", "RecurrentNnx"), SEQUENCE),
    **dict.fromkeys(("elementwise", "arranging", "indexing", "flat_graphs"), SEQUENCE),
    **dict.fromkeys(("Transformed", "SharedKey", "Stateful", "Spectral", "bound"), ROW),
    "with_losses": [(6, 4), "losses"],
    "with_ctc": [(6, 4), "ctc"],
    **dict.fromkeys(("true_gradient", "false_gradient", "Unsupported", "branching"), ROW),
    **dict.fromkeys(("drawing_on_the_host", "ReusedKey", "Counting", "Remembering"), ROW),
    **dict.fromkeys(("FromData", "not_a_module"), ROW),
}
