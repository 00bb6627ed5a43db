"""Train `clicks` in a plain Keras loop, and print its losses and its score."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

STUDIES = Path(__file__).resolve().parents[1] / "config" / "studies"
sys.path.insert(0, str(STUDIES))
import clicks  # noqa: E402

BETA_2, EPSILON = 0.999, 1e-8


def columns(examples: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """List the model's inputs, and then the clicks."""
    history = keras.utils.pad_sequences([e["history"] for e in examples], padding="post")
    item, slot, price, clicked = (
        np.array([each[name] for each in examples]) for name in ("item", "slot", "price", "clicked")
    )
    return [item, history, slot, price, clicked]


def main(settings: dict[str, Any], orders: np.ndarray) -> None:
    """`orders` has the run's order of examples for each epoch."""
    data = {name: columns(each) for name, each in clicks.log(**settings["data"]).items()}
    size, losses = settings["batch_size"], list[float]()
    keras.utils.set_random_seed(settings["seed"])
    model, steps = (
        clicks.build(**settings["model"]),
        len(orders) * math.ceil(orders.shape[1] / size),
    )
    optimizer = keras.optimizers.Adam(beta_2=BETA_2)

    @tf.function(reduce_retracing=True)
    def step(batch: list[tf.Tensor], epsilon: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = clicks.loss(model(batch[:-1], training=True), batch[-1])
        # A table's gradient comes as slices, whose squares Keras would take before adding them.
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))
        optimizer.epsilon = epsilon
        optimizer.apply(list(gradients), model.trainable_weights)
        return loss

    for order in orders:
        for start in range(0, len(order), size):
            n, rows = len(losses), order[start : start + size]
            share = min(1, (n + 1) / settings["warmup"]) * (1 + math.cos(math.pi * n / steps)) / 2
            optimizer.learning_rate = settings["lr"] * share
            # Keras adds epsilon before the bias correction, and the paper after it.
            epsilon = tf.constant(EPSILON * math.sqrt(1 - BETA_2 ** (n + 1)))
            losses.append(float(step([tf.constant(x[rows]) for x in data["train"]], epsilon)))
    *inputs, clicked = data["test"]
    print(json.dumps({"losses": losses, "score": float(clicks.right(model(inputs), clicked))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[2]), np.load(sys.argv[3]))
