"""Train `molecules` in a plain Flax loop, and print its losses and its score."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

STUDIES = Path(__file__).resolve().parents[1] / "config" / "studies"
sys.path.insert(0, str(STUDIES))
import molecules  # noqa: E402

FILLS = {"atoms": 0, "senders": -1, "receivers": -1}


def padded(examples: list[dict[str, Any]]) -> list[np.ndarray]:
    """Give the model's three inputs, and then the counts."""
    fields = []
    for name, fill in FILLS.items():
        rows = [each[name] for each in examples]
        length = max(map(len, rows))
        fields.append([np.pad(x, (0, length - len(x)), constant_values=fill) for x in rows])
    return [*map(np.array, fields), np.array([each["count"] for each in examples])]


@nnx.jit
def step(model: nnx.Module, optimizer: nnx.Optimizer, *batch: Any) -> Any:
    loss, gradients = nnx.value_and_grad(lambda e: molecules.loss(e(*batch[:-1]), batch[-1]))(model)
    optimizer.update(model, gradients)
    return loss


def main(settings: dict[str, Any], orders: np.ndarray) -> None:
    """`orders` has the run's order of examples for each epoch."""
    data, size, losses = molecules.molecules(**settings["data"]), settings["batch_size"], []
    train, test = padded(data["train"]), padded(data["test"])
    model = molecules.GraphNetwork(**settings["model"], rngs=nnx.Rngs(settings["seed"]))
    steps = len(orders) * math.ceil(orders.shape[1] / size)

    def rate(n: Any) -> Any:
        warming = jnp.minimum(1, (n + 1) / settings["warmup"])
        return settings["lr"] * warming * (1 + jnp.cos(math.pi * n / steps)) / 2

    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    for order in orders:
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            losses.append(step(model, optimizer, *(each[rows] for each in train)).item())
    score = molecules.error(model(*test[:-1]), test[-1]).item()
    print(json.dumps({"losses": losses, "score": score}))


if __name__ == "__main__":
    main(json.loads(sys.argv[2]), np.load(sys.argv[3]))
