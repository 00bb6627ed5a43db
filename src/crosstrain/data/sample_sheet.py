"""A picture of a prepared dataset: a row of training examples for each class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from crosstrain.data.prepared import Examples, as_bytes
from crosstrain.files import replacing

MAX_CLASSES = 100
COLUMNS = 10
CAPTION = 170
"""The width of the column of names, in pixels."""
CELL = 72
GAP = 4


def write_sample_sheet(examples: Examples, classes: tuple[str, ...], file: Path) -> None:
    shown, step = classes[:MAX_CLASSES], CELL + GAP
    sheet = Image.new("RGB", (CAPTION + COLUMNS * step, GAP + len(shown) * step), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, name in enumerate(shown):
        top = GAP + number * step
        # The number ties a row to the table, where the font lacks a name's script.
        caption = f"{number}  {' '.join(name.split())}"[:60]
        while draw.textlength(caption, font) > CAPTION - 2 * GAP:
            caption = caption[:-2] + "…"
        draw.text((GAP, top + CELL // 2 - 8), caption, "black", font)
        indices = np.flatnonzero(examples.labels == number)
        # Spread over the class, since neighbouring files are often one burst of photos.
        picks = np.linspace(0, len(indices) - 1, min(COLUMNS, len(indices))).astype(int)
        for column, index in enumerate(indices[picks]):
            thumbnail = _thumbnail(as_bytes(examples.inputs[index]))
            sheet.paste(thumbnail, (CAPTION + column * step, top))
    with replacing(file) as scratch:
        sheet.save(scratch, "PNG")


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    scale = CELL / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    # Enlarged without smoothing, to show what the model is given.
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)
