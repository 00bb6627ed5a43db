"""One step's augmentation. Draws are for the whole batch, so that its shares agree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.models.draws import generator
from crosstrain.study.augmentation import Augment
from crosstrain.training.transforms import HOST, bilinear, nearest

Rows = slice | np.ndarray
# As in torchvision's RandomResizedCrop.
_WIDEST_RATIO, _TRIES = 4 / 3, 10


@dataclass(frozen=True)
class Augmentation:
    options: Augment
    seed: int
    step: int
    total: int
    """Examples in the whole batch."""

    def images(self, images: np.ndarray, rows: Rows) -> np.ndarray:
        """Move `rows` of the batch. A resized crop turns bytes into floats from 0 to 1."""
        if self.options.resized_crop:
            scale = np.float32(255 if images.dtype == np.uint8 else 1)
            images = self._resized(images.astype(np.float32), rows, bilinear)
            images /= scale
        return self._shifted(images, rows, 0)

    def masks(self, masks: np.ndarray, rows: Rows, unlabelled: int) -> np.ndarray:
        moved = masks.reshape(*masks.shape[:3], -1)
        if self.options.resized_crop:
            moved = self._resized(moved, rows, nearest)
        return self._shifted(moved, rows, unlabelled).reshape(masks.shape)

    def lines_read(self, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Give flips and crops as the stored rows and columns shown. Outside them is black."""
        shifts = self._corners - self.options.crop
        down, across = (np.arange(n) + shifts[:, axis, None] for axis, n in enumerate(size))
        if self.options.flip:
            across = np.where(self._mirrored[:, None], size[1] - 1 - across, across)
        return down, across

    def boxes(self, size: tuple[int, ...]) -> np.ndarray:
        """Draw each resized crop's top, left, height and width. If no try fits, it is the image."""
        assert self.options.resized_crop
        source, tries = generator(self.seed, "resized_crop", self.step), (self.total, _TRIES, 1)
        areas = source.uniform(*self.options.resized_crop, tries)
        ratios = _WIDEST_RATIO ** (source.uniform(-1, 1, tries) * [-1, 1])
        sides = np.maximum(np.rint(np.sqrt(areas * ratios) * size), 1).astype(np.int64)
        sides = np.concatenate([sides, np.full((self.total, 1, 2), size)], axis=1)
        first = sides[np.arange(self.total), (sides <= size).all(2).argmax(1)]
        return np.hstack([source.integers(0, size - first + 1), first])

    @cached_property
    def own_share(self) -> float:
        """An example's weight in its mixture. It is the larger, so its label stays the main one."""
        alpha = self.options.mixup
        drawn = generator(self.seed, "mixup", self.step).beta(alpha, alpha)
        return float(np.float32(max(drawn, 1 - drawn)))

    def with_partners(self, rows: slice) -> np.ndarray:
        """Each example is mixed with the one before it, and the batch's first with its last."""
        return np.arange(rows.start - 1, rows.stop) % self.total

    def mixed(self, values: Value) -> Value:
        """Mix the values of the rows that `with_partners` lists."""
        return values[1:] * self.own_share + values[:-1] * (1 - self.own_share)

    def _resized(self, images: np.ndarray, rows: Rows, resize: Callable[..., Value]) -> np.ndarray:
        size, resized = images.shape[1:3], np.empty_like(images)
        for n, (top, left, height, width) in enumerate(self.boxes(size)[rows].tolist()):
            part = images[n : n + 1, top : top + height, left : left + width]
            resized[n] = resize(HOST, resize(HOST, part, size[1], 2), size[0], 1)
        return resized

    def _shifted(self, images: np.ndarray, rows: Rows, padding: int) -> np.ndarray:
        if self.options.flip:
            mirrored, images = self._mirrored[rows], images.copy()
            # NumPy is slow when the last axis is short, so a pixel moves as one value.
            pixels = images.view(f"V{images.itemsize * images.shape[3]}")[..., 0]
            pixels[mirrored] = pixels[mirrored, :, ::-1]
        if border := self.options.crop:
            borders = ((0, 0), (border, border), (border, border), (0, 0))
            padded = np.pad(images, borders, constant_values=padding)
            height, width = images.shape[1:3]
            pairs = zip(padded, self._corners[rows].tolist(), strict=True)
            images = np.stack(
                [x[top : top + height, left : left + width] for x, (top, left) in pairs]
            )
        return images

    @cached_property
    def _mirrored(self) -> np.ndarray:
        return generator(self.seed, "flip", self.step).random(self.total) < 0.5

    @cached_property
    def _corners(self) -> np.ndarray:
        places = 2 * self.options.crop + 1
        return generator(self.seed, "crop", self.step).integers(0, places, (self.total, 2))
