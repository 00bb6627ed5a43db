"""From stored pixels to a network's input: scale, normalise and resize."""

from dataclasses import dataclass

import numpy as np

from crosstrain.model.pretrained import IMAGENET_MEAN, IMAGENET_STD, pretrained_backbones
from crosstrain.study.experiments import Input
from crosstrain.study.schema import Setup


@dataclass(frozen=True)
class Preprocessing:
    options: Input
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, setup: Setup) -> "Preprocessing":
        options = setup.experiment.input
        pretrained = bool(pretrained_backbones(setup.model))
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if pretrained else ((0.0,), (1.0,))
        return cls(options, options.mean or mean, options.std or std)

    def __call__(self, examples: np.ndarray) -> np.ndarray:
        # NumPy is slow when the last axis is short, so each row of pixels is taken as one vector.
        shape = examples.shape
        values: np.ndarray = examples.reshape(
            -1, int(np.prod(shape[-2:] if len(shape) == 4 else shape[-1:]))
        )
        values = values.astype(np.float32)
        if examples.dtype == np.uint8:
            values /= 255
        values -= np.resize(np.array(self.mean, np.float32), values.shape[1])
        values /= np.resize(np.array(self.std, np.float32), values.shape[1])
        values = values.reshape(shape)
        if self.options.size:
            resize = _bilinear if self.options.resize == "bilinear" else _nearest
            # The width goes first, while there are few rows to gather from.
            values = resize(resize(values, self.options.size[1], 2), self.options.size[0], 1)
        return values


def _nearest(images: np.ndarray, length: int, axis: int) -> np.ndarray:
    return images.take((2 * np.arange(length) + 1) * images.shape[axis] // (2 * length), axis)


def _bilinear(images: np.ndarray, length: int, axis: int) -> np.ndarray:
    last = images.shape[axis] - 1
    centres = np.clip((np.arange(length) + 0.5) * (last + 1) / length - 0.5, 0, last)
    before = centres.astype(np.int64)
    low, high = images.take(before, axis), images.take(np.minimum(before + 1, last), axis)
    high -= low
    high *= (centres - before).astype(np.float32).reshape(-1, *[1] * (images.ndim - axis - 1))
    high += low
    return high
