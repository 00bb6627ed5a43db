"""A graph network that counts the oxygen atoms bonded to a nitrogen, in made-up molecules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

ELEMENTS = ("none", "carbon", "nitrogen", "oxygen")
NITROGEN, OXYGEN = ELEMENTS.index("nitrogen"), ELEMENTS.index("oxygen")


def molecule(random: np.random.Generator) -> dict:
    """Make a tree of 6 to 16 atoms, with two further bonds that close rings."""
    size = random.integers(6, 17)
    atoms = random.choice([1, NITROGEN, OXYGEN], size, p=[0.4, 0.25, 0.35])
    bonds = [(random.integers(atom), atom) for atom in range(1, size)]
    bonds += [random.choice(size, 2, replace=False) for _ in range(2)]
    first, second = np.transpose(bonds)
    senders, receivers = np.r_[first, second], np.r_[second, first]
    beside_nitrogen = np.unique(receivers[atoms[senders] == NITROGEN])
    count = np.sum(atoms[beside_nitrogen] == OXYGEN, dtype=np.float32)
    return {"atoms": atoms, "senders": senders, "receivers": receivers, "count": count}


def molecules(train: int, test: int) -> dict[str, list[dict]]:
    random = np.random.default_rng(0)
    sizes = {"train": train, "test": test}
    return {split: [molecule(random) for _ in range(size)] for split, size in sizes.items()}


class Messages(nnx.Module):
    """Each atom adds up what its neighbours send."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.message = nnx.Linear(2 * width, width, rngs=rngs)
        self.update = nnx.Linear(2 * width, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: Array, senders: Array, receivers: Array) -> Array:
        rows = jnp.arange(len(x))[:, None]
        ends = jnp.concatenate([x[rows, senders], x[rows, receivers]], -1)
        sent = nnx.silu(self.message(ends))
        # A padding bond goes to the atom -1, which `segment_sum` drops.
        received = jax.vmap(lambda *own: jax.ops.segment_sum(*own, x.shape[1]))(sent, receivers)
        return self.norm(x + nnx.silu(self.update(jnp.concatenate([x, received], -1))))


class GraphNetwork(nnx.Module):
    def __init__(self, width: int, depth: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(len(ELEMENTS), width, rngs=rngs)
        self.layers = nnx.List([Messages(width, rngs) for _ in range(depth)])
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, atoms: Array, senders: Array, receivers: Array) -> Array:
        x = self.embed(atoms)
        for layer in self.layers:
            x = layer(x, senders, receivers)
        return jnp.where(atoms > 0, nnx.sigmoid(self.head(x)[..., 0]), 0).sum(1)


def loss(predicted: Array, count: Array) -> Array:
    return optax.huber_loss(predicted, count).mean()


def error(predicted: Array, count: Array) -> Array:
    return jnp.abs(predicted - count).mean()
