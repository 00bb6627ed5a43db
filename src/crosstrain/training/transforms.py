"""From stored pixels to a network's input: scale, normalise and resize."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.graph.graph import Normalisation
from crosstrain.models.pretrained import IMAGENET_MEAN, IMAGENET_STD, pretrained_backbones
from crosstrain.study.experiments import Input
from crosstrain.study.schema import ExperimentConfig


class Storage(NamedTuple):
    """The few operations that make a batch, on the host or on a device."""

    put: Callable[[np.ndarray], Value]
    take: Callable[[Value, Value, int], Value]
    reshape: Callable[[Value, tuple[int, ...]], Value]


HOST = Storage(np.asarray, np.take, np.reshape)


@dataclass(frozen=True)
class Preprocessing:
    options: Input
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: tuple[int, ...] | None = None
    """The order in which the model takes them, once they are scaled."""
    as_stored: bool = False
    """Whether the inputs are the user's own arrays, which reach the model as they are."""

    @classmethod
    def of(cls, config: ExperimentConfig, expected: Normalisation | None = None) -> "Preprocessing":
        """`expected` is a pretrained import's own mean and deviation."""
        options = config.experiment.input
        pretrained = bool(pretrained_backbones(config.model))
        own = expected or ((IMAGENET_MEAN, IMAGENET_STD) if pretrained else ((0.0,), (1.0,)))
        channels = own[2] if len(own) == 3 else None
        if config.dataset.call:
            return cls(options, (0.0,), (1.0,), as_stored=True)
        return cls(options, options.mean or own[0], options.std or own[1], channels)

    def fits(self, channels: int) -> bool:
        """Values for other channels than the data's would fall on its pixels in stripes."""
        fits = (len(each) == channels or len(set(each)) == 1 for each in (self.mean, self.std))
        return all(fits) and (not self.channels or len(self.channels) == channels)

    def __call__(self, examples: np.ndarray) -> np.ndarray:
        if examples.dtype.kind == "i" or (self.as_stored and examples.dtype.kind == "u"):
            return examples.astype(np.int64)
        if self.as_stored or examples.dtype.kind == "b":
            return examples
        return self.on(HOST, examples.astype(np.float32), examples.dtype == np.uint8)

    def on(self, storage: Storage, values: Value, are_pixels: bool) -> Value:
        """`values` are float32, and may be written over."""
        # NumPy is slow when the last axis is short, so each row of pixels is taken as one vector.
        shape = tuple(values.shape)
        length = math.prod(shape[-2:] if len(shape) == 4 else shape[-1:])
        values = storage.reshape(values, (-1, length))
        if are_pixels:
            values /= storage.put(np.array(255, np.float32))
        if any(self.mean):
            values -= storage.put(_repeated(self.mean, length))
        if any(std != 1 for std in self.std):
            values /= storage.put(_repeated(self.std, length))
        values = storage.reshape(values, shape)
        if self.channels:
            values = storage.take(values, storage.put(np.array(self.channels)), 3)
        if self.options.size:
            resize = bilinear if self.options.resize == "bilinear" else nearest
            # The width goes first, while there are few rows to gather from.
            for axis in (2, 1):
                values = resize(storage, values, self.options.size[axis - 1], axis)
        return values


@lru_cache(maxsize=8)
def _repeated(values: tuple[float, ...], length: int) -> np.ndarray:
    return np.resize(np.array(values, np.float32), length)


def nearest(storage: Storage, images: Value, length: int, axis: int) -> Value:
    index = (2 * np.arange(length) + 1) * images.shape[axis] // (2 * length)
    return storage.take(images, storage.put(index), axis)


def bilinear(storage: Storage, images: Value, length: int, axis: int) -> Value:
    last = images.shape[axis] - 1
    centres = np.clip((np.arange(length) + 0.5) * (last + 1) / length - 0.5, 0, last)
    before = centres.astype(np.int64)
    low, high = (
        storage.take(images, storage.put(index), axis)
        for index in (before, np.minimum(before + 1, last))
    )
    high -= low
    high *= storage.put((centres - before).astype(np.float32).reshape(-1, *[1] * (3 - axis)))
    high += low
    return high
