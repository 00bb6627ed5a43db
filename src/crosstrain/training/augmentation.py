"""Random flips and crops of uint8 images."""

import numpy as np

from crosstrain.model.draws import generator
from crosstrain.study.experiments import Augment


def augment(
    images: np.ndarray, options: Augment, seed: int, step: int, total: int, rows: slice
) -> np.ndarray:
    """`images` are `rows` of a batch of `total`. Draws are for all of it, so shares agree."""
    if options.flip:
        mirrored = (generator(seed, "flip", step).random(total) < 0.5)[rows]
        images = images.copy()
        images[mirrored] = images[mirrored, :, ::-1]
    if border := options.crop:
        corners = generator(seed, "crop", step).integers(0, 2 * border + 1, (total, 2))[rows]
        padded = np.pad(images, ((0, 0), (border, border), (border, border), (0, 0)))
        height, width = images.shape[1:3]
        images = np.stack(
            [
                image[top : top + height, left : left + width]
                for image, (top, left) in zip(padded, corners.tolist(), strict=True)
            ]
        )
    return images
