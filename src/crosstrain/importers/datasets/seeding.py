"""Seed every generator that a dataset may draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

_SEEDERS = {
    "torch": lambda torch, seed: torch.manual_seed(seed),
    "paddle": lambda paddle, seed: paddle.seed(seed),
    "tensorflow": lambda tf, seed: tf.random.set_seed(seed),
    "keras": lambda keras, seed: keras.utils.set_random_seed(seed),
}
_entropy = random.Random(0)


def imported_frameworks() -> list[str]:
    return [name for name in _SEEDERS if name in sys.modules]


def seed_all(seed: int) -> None:
    for name in imported_frameworks():
        _SEEDERS[name](sys.modules[name], seed)
    random.seed(seed)
    np.random.seed(seed)
    _entropy.seed(f"entropy {seed}")


@contextmanager
def seeded_entropy() -> Iterator[None]:
    """Make `default_rng()` and `Random()`, which would ask the system, follow `seed_all`."""
    own_seed = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        own_seed(self, _entropy.getrandbits(128) if a is None else a, version)

    with (
        patch("numpy.random.bit_generator.randbits", _entropy.getrandbits, create=True),
        patch.object(random.Random, "seed", seed),
    ):
        yield
