"""Examples with 6×4 numbers, and 6 ids that are padded with 0."""

import numpy as np


def examples():
    random = np.random.default_rng(0)
    x, ids = random.standard_normal((24, 6, 4), np.float32), random.integers(1, 6, (24, 6))
    ids *= np.arange(6) <= np.arange(24)[:, None] % 6
    rows = [{"x": a, "ids": b, "label": a[0, :3].argmax()} for a, b in zip(x, ids, strict=True)]
    return {"train": rows[:16], "test": rows[16:]}
