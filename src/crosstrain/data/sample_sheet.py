"""A picture of a prepared dataset: a row of training examples for each class, or of masks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from crosstrain.data.mask_pictures import as_picture, coloured, mask_classes, spread
from crosstrain.data.prepared import Examples, as_bytes
from crosstrain.files import replacing
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Manifest

MAX_CLASSES = 100
COLUMNS = 10
CAPTION = 170
"""The width of the column of names, in pixels."""
CELL = 72
GAP = 4


def sample_rows(examples: Examples, manifest: Manifest) -> dict[str, list[np.ndarray]]:
    """Give each row's caption and pictures. A dataset that has nothing to show has no row."""
    if classes := mask_classes(manifest):
        picks, area = spread(len(examples), COLUMNS), examples.labels.shape[1:]
        images = [x for n in picks if (x := as_picture(examples.inputs[n], area)) is not None]
        masks = [coloured(examples.labels[n], len(classes), manifest.ignore) for n in picks]
        both = [image // 2 + mask // 2 for image, mask in zip(images, masks, strict=False)]
        return {"image": images, "mask": masks, "both": both} if images else {}
    rows, labels = {}, examples.fields.get(LABELS, np.zeros(0))[: len(examples)]
    for number, name in enumerate(manifest.classes[:MAX_CLASSES] if manifest.has_images else ()):
        indices = np.flatnonzero(labels[:, number] if manifest.labelled_for else labels == number)
        # The number ties a row to the table, where the font lacks a name's script.
        rows[f"{number}  {' '.join(name.split())}"[:60]] = [
            as_bytes(examples.inputs[index]) for index in indices[spread(len(indices), COLUMNS)]
        ]
    return rows


def write_sample_sheet(rows: dict[str, list[np.ndarray]], file: Path) -> None:
    step = CELL + GAP
    sheet = Image.new("RGB", (CAPTION + COLUMNS * step, GAP + len(rows) * step), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (caption, pictures) in enumerate(rows.items()):
        top = GAP + number * step
        while draw.textlength(caption, font) > CAPTION - 2 * GAP:
            caption = caption[:-2] + "…"
        draw.text((GAP, top + CELL // 2 - 8), caption, "black", font)
        for column, pixels in enumerate(pictures):
            sheet.paste(_thumbnail(pixels), (CAPTION + column * step, top))
    with replacing(file) as scratch:
        sheet.save(scratch, "PNG")


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    scale = CELL / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    # Enlarged without smoothing, to show what the model is given.
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)
