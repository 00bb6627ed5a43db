"""The `synthetic` source: seeded noise, in which there is nothing to learn."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crosstrain.data.sources.archives import check_room
from crosstrain.data.sources.arrays import BATCH_VALUES, Named, source_of
from crosstrain.data.sources.npz import map_npy
from crosstrain.data.sources.source import Source
from crosstrain.data.writing import write_array
from crosstrain.models.draws import generator
from crosstrain.study.datasets import Synthetic


def draw_synthetic(options: Synthetic, scratch: Path) -> Source:
    size = math.prod(options.shape) * (1 if len(options.shape) > 1 else 4)
    check_room(Path("synthetic"), 2 * size * (options.train + options.test), scratch)
    pairs = {}
    for split, count in (("train", options.train), ("test", options.test)):
        write_array(file := scratch / f"{split}.npy", _blocks(options.shape, split, count))
        pairs[split] = map_npy(file, split), Named(split, np.arange(count) % options.classes)
    return source_of(pairs)


def _blocks(shape: tuple[int, ...], split: str, count: int) -> Iterator[np.ndarray]:
    step = max(1, BATCH_VALUES // math.prod(shape))
    for start in range(0, count, step):
        draw, block = generator(0, f"synthetic/{split}", start), (min(step, count - start), *shape)
        if len(shape) == 1:
            yield draw.random(block, np.float32)
        else:
            yield draw.integers(0, 256, block, np.uint8)
