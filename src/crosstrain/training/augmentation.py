"""Random flips and crops of uint8 images."""

import numpy as np

from crosstrain.models.draws import generator
from crosstrain.study.experiments import Augment


def augment(
    images: np.ndarray, options: Augment, seed: int, step: int, total: int, rows: slice
) -> np.ndarray:
    """`images` are `rows` of a batch of `total`. Draws are for all of it, so shares agree."""
    if options.flip:
        mirrored = _mirrored(seed, step, total)[rows]
        images = images.copy()
        # NumPy is slow when the last axis is short, so a pixel moves as one value.
        pixels = images.view(f"V{images.itemsize * images.shape[3]}")[..., 0]
        pixels[mirrored] = pixels[mirrored, :, ::-1]
    if border := options.crop:
        corners = _corners(border, seed, step, total)[rows]
        padded = np.pad(images, ((0, 0), (border, border), (border, border), (0, 0)))
        height, width = images.shape[1:3]
        images = np.stack(
            [
                image[top : top + height, left : left + width]
                for image, (top, left) in zip(padded, corners.tolist(), strict=True)
            ]
        )
    return images


def lines_read(
    area: tuple[int, ...], options: Augment, seed: int, step: int, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """The same as the stored rows and columns that each example shows. Those outside are black."""
    shifts = _corners(options.crop, seed, step, total) - options.crop
    down, across = (np.arange(length) + shifts[:, axis, None] for axis, length in enumerate(area))
    if options.flip:
        across = np.where(_mirrored(seed, step, total)[:, None], area[1] - 1 - across, across)
    return down, across


def _mirrored(seed: int, step: int, total: int) -> np.ndarray:
    return generator(seed, "flip", step).random(total) < 0.5


def _corners(border: int, seed: int, step: int, total: int) -> np.ndarray:
    return generator(seed, "crop", step).integers(0, 2 * border + 1, (total, 2))
