"""Datasets as a user would write them."""

import numpy as np


def baskets(count, seed):
    random = np.random.default_rng(seed)
    for number in range(count):
        items = random.integers(1, 9, 1 + number % 5)
        extra = random.normal(size=3).astype(np.float32)
        yield {"item ids": items, "extra": extra, "steps": items[::-1], "price": items.sum() / 9}


def shop():
    return {"train": list(baskets(32, 0)), "test": list(baskets(10, 1))}


def other_shop():
    return list(baskets(7, 2))


def unpriced():
    return [{"item ids": each["item ids"], "extra": each["extra"]} for each in baskets(3, 2)]
