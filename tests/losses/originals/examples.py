"""Made-up examples with fields of every type. Some tokens and tags are padding."""

import numpy as np


def split(count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        numbers, length = random.standard_normal(5), random.integers(1, 5)
        ids = np.where(np.arange(4) < length, random.integers(1, 9, 4), 0)
        yield {
            "numbers": numbers,
            "ids": ids,
            "seen": ids > 0,
            "tags": np.where(ids > 0, ids % 3, -100),
            "weights": np.float32(random.uniform(0.5, 2)),
            "label": int(numbers[:3].argmax()),
        }


def examples():
    return {"train": list(split(23, 0)), "test": list(split(10, 1))}


def batches(name, size):
    rows = examples()[name]
    for start in range(0, len(rows), size):
        fields = {key: np.stack([e[key] for e in rows[start : start + size]]) for key in rows[0]}
        yield {key: np.float32(x) if x.dtype.kind == "f" else x for key, x in fields.items()}
