"""Bring one uint8 or float32 H×W×C image, or its mask, to a size and a number of channels."""

import numpy as np
from PIL import Image, ImageOps

from crosstrain.data.sources.source import Form
from crosstrain.errors import CrosstrainError

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
"""Pillow's weights, which it applies to bytes only."""


def conform(pixels: np.ndarray, form: Form) -> np.ndarray:
    if form.size is not None and pixels.shape[:2] != form.size:
        pixels = _resized(pixels, form.size, form.fit)
    found = pixels.shape[2]
    if form.channels in (None, found):
        return pixels
    if (found, form.channels) == (1, 3):
        return np.repeat(pixels, 3, axis=2)
    if (found, form.channels) == (3, 1):
        if pixels.dtype != np.uint8:
            return np.asarray(pixels @ _LUMA)
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    raise CrosstrainError(f"images with {found} channels cannot be converted to {form.channels}")


def conform_mask(mask: np.ndarray, form: Form, padding: int) -> np.ndarray:
    if form.size is None or mask.shape == form.size:
        return mask
    nearest = Image.Resampling.NEAREST
    return np.asarray(_fitted(Image.fromarray(mask), form.size, form.fit, nearest, padding))


def _resized(pixels: np.ndarray, size: tuple[int, int], fit: str) -> np.ndarray:
    if pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return np.asarray(_fitted(Image.fromarray(pixels), size, fit))
    # One plane at a time, or Pillow would take a second or a fourth channel for opacity.
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    return np.stack([np.asarray(_fitted(plane, size, fit)) for plane in planes], axis=2)


def _fitted(
    image: Image.Image,
    size: tuple[int, int],
    fit: str,
    method: Image.Resampling = Image.Resampling.BILINEAR,
    padding: int = 0,
) -> Image.Image:
    height, width = size
    if fit == "stretch":
        return image.resize((width, height), method)
    if fit == "crop":
        return ImageOps.fit(image, (width, height), method)
    # ImageOps.pad fails on an image so thin that a side rounds to nothing.
    scale = min(width / image.width, height / image.height)
    inner = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = Image.new(image.mode, (width, height), padding)
    corner = (round((width - inner[0]) / 2), round((height - inner[1]) / 2))
    canvas.paste(image.resize(inner, method), corner)
    return canvas
