"""Seed every generator that a dataset may draw from."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "torch": lambda torch, seed: torch.manual_seed(seed),
    "paddle": lambda paddle, seed: paddle.seed(seed),
    "tensorflow": lambda tf, seed: tf.random.set_seed(seed),
    "keras": lambda keras, seed: keras.utils.set_random_seed(seed),
}


def imported_frameworks() -> list[str]:
    return [name for name in _SEEDERS if name in sys.modules]


class Seeds:
    """The global generators, and those that the user's code makes without a seed."""

    def __init__(self) -> None:
        self._entropy = random.Random(0)
        self._unseeded: list[random.Random | np.random.Generator] = []
        self._is_calling = False

    def for_call(self) -> None:
        """Always the same, so that a split that the user's function draws never changes."""
        self._seed(0)
        self._is_calling = True

    def for_pass(self, seed: int) -> None:
        self._seed(seed)
        self._is_calling = False
        for each in self._unseeded:
            if isinstance(each, random.Random):
                each.seed(self._entropy.getrandbits(128))
            else:
                each.bit_generator.state = np.random.PCG64(self._entropy.getrandbits(128)).state

    @contextmanager
    def in_place_of_the_system(self) -> Iterator[None]:
        """Supply the entropy of `default_rng()`, `RandomState()` and `Random()`."""
        own_seed, own_default = random.Random.seed, np.random.default_rng

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            own_seed(generator, self._entropy.getrandbits(128) if a is None else a, version)
            if a is None and self._is_calling:
                self._unseeded.append(generator)

        def default_rng(seed: Any = None) -> np.random.Generator:
            generator = own_default(seed)
            if seed is None and self._is_calling:
                self._unseeded.append(generator)
            return generator

        with (
            patch("numpy.random.bit_generator.randbits", self._entropy.getrandbits, create=True),
            patch("numpy.random.default_rng", default_rng),
            patch.object(random.Random, "seed", seed),
        ):
            yield

    def _seed(self, seed: int) -> None:
        for name in imported_frameworks():
            _SEEDERS[name](sys.modules[name], seed)
        if tf := sys.modules.get("tensorflow"):
            # Or the calls of a parallel `map` would race for the random numbers.
            tf.config.experimental.enable_op_determinism()
        random.seed(seed)
        np.random.seed(seed)
        self._entropy.seed(f"entropy {seed}")
