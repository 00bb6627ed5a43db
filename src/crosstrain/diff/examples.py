"""The batches that the models are tried on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crosstrain.diff.sides import Input, read_examples

Batch = list[np.ndarray]
_SMALL = 2**15


@dataclass(frozen=True)
class Examples:
    inputs: Sequence[Input]
    is_positive: bool = False
    """Whether random numbers are to lie between 0 and 1, for a model that takes no others."""

    @property
    def batch_size(self) -> int:
        return 4 if sum(math.prod(each.shape) for each in self.inputs) <= _SMALL else 2

    @property
    def has_random_floats(self) -> bool:
        return any(not (each.file or each.ids) for each in self.inputs)

    def batch(
        self, seed: int, extra: int = 0, scales: Sequence[float] = (1,), shift: float = 0
    ) -> Batch:
        """`scales` go to the examples in turn. Real examples are taken as they are."""
        generator, size, batch = np.random.default_rng(seed), self.batch_size + extra, []
        for each in self.inputs:
            shape = (size, *each.shape)
            if each.file:
                batch.append(
                    read_examples(each.file).take(seed * size + np.arange(size), 0, mode="wrap")
                )
            elif each.ids:
                ids = generator.integers(0, each.ids, shape)
                # Padding, and the table's last row, are where lookups differ.
                ids.flat[0], ids.flat[-1] = each.ids - 1, 0
                batch.append(ids)
            elif self.is_positive:
                batch.append(generator.uniform(0.01, 0.99, shape).astype(np.float32))
            else:
                scale = np.resize(scales, size).reshape(-1, *[1] * len(each.shape))
                batch.append((generator.standard_normal(shape) * scale + shift).astype(np.float32))
        return [np.asarray(x, x.dtype.newbyteorder("=")) for x in batch]

    def unusual(self) -> Iterator[Batch]:
        """Yield batches that may send a model down another branch."""
        settings = itertools.product((0, 3, -3, 100, -100), (1, 1e-3, 30, 1e4))
        for seed, (shift, scale) in enumerate(settings, 10):
            yield self.batch(seed, scales=[scale], shift=shift)
