"""A click model with embeddings and a history, on a made-up log with a planted rule."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ITEMS, TOPICS, SLOTS, LONGEST = 60, 6, 4, 12


def log(train: int, test: int) -> dict[str, list[dict[str, np.ndarray]]]:
    """People click on the topics that they have looked at, on early slots and on low prices."""
    random = np.random.default_rng(0)

    def example() -> dict[str, np.ndarray]:
        # Items count from 1, since 0 pads a history.
        favourite, length = random.integers(TOPICS), random.integers(1, LONGEST + 1)
        topics = np.where(
            random.random(length) < 0.7, favourite, random.integers(TOPICS, size=length)
        )
        history = 1 + topics + TOPICS * random.integers(ITEMS // TOPICS, size=length)
        topic = favourite if random.random() < 0.3 else random.integers(TOPICS)
        item = 1 + topic + TOPICS * random.integers(ITEMS // TOPICS)
        slot, price = random.integers(SLOTS), random.standard_normal(1).astype(np.float32)
        appeal = 7 * np.mean(topics == topic) - 0.5 * slot - price[0] - 1.5
        clicked = np.float32([random.logistic() < appeal])
        return {"item": item, "history": history, "slot": slot, "price": price, "clicked": clicked}

    return {"train": [example() for _ in range(train)], "test": [example() for _ in range(test)]}


def build(width: int) -> keras.Model:
    item, slot = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    history, price = keras.Input((None,), dtype="int64"), keras.Input((1,))
    table = layers.Embedding(ITEMS + 1, width, mask_zero=True, name="items")
    offered, seen = table(item), table(history)
    taste = layers.GlobalAveragePooling1D()(seen)
    recent = layers.GRU(width, name="recent")(seen)
    place = layers.Embedding(SLOTS, 4, name="slots")(slot)
    match = ops.sum(offered * taste, axis=1, keepdims=True)
    x = ops.concatenate([offered * taste, offered * recent, place, price], axis=1)
    x = layers.Dense(2 * width, "silu", name="hidden")(x)
    return keras.Model([item, history, slot, price], layers.Dense(1, name="head")(x) + match)


def loss(logits: tf.Tensor, clicked: tf.Tensor) -> tf.Tensor:
    return ops.mean(keras.losses.binary_crossentropy(clicked, logits, from_logits=True))


def right(logits: tf.Tensor, clicked: tf.Tensor) -> tf.Tensor:
    """The share of the clicks and the misses that the model foresees."""
    return ops.mean(ops.cast(ops.equal(logits > 0, clicked > 0.5), logits.dtype))
