"""Draw images and their masks, for a report or a sample sheet. A worker has NumPy alone."""

import colorsys

import numpy as np

from crosstrain.data.prepared import as_bytes
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Manifest

MASKS_SHOWN = 6
UNLABELLED = (255, 255, 255)


def mask_classes(manifest: Manifest) -> tuple[str, ...]:
    """Name the classes of the label, if that is a mask."""
    if field := manifest.fields.get(manifest.roles.get(LABELS, "")):
        return field.classes if len(field.shape) == 2 else ()
    return manifest.classes if manifest.labelled_for == "segmentation" else ()


def class_colours(count: int) -> list[tuple[int, ...]]:
    """Class 0 is dark, and the golden ratio keeps the hues of the others apart."""
    shades = (
        colorsys.hsv_to_rgb(0.11 + 0.618 * n, 0.8, 0.95 - n % 3 / 6) for n in range(count - 1)
    )
    return [(28, 36, 48), *(tuple(round(255 * each) for each in shade) for shade in shades)]


def spread(count: int, most: int) -> list[int]:
    """Choose indices from end to end, since neighbouring files are often one burst of photos."""
    return list(map(int, np.linspace(0, count - 1, min(most, count))))


def coloured(mask: np.ndarray, classes: int, ignore: int | None = None) -> np.ndarray:
    colours = np.array([*class_colours(classes), UNLABELLED], np.uint8)
    is_labelled = (mask >= 0) & (mask < classes) & (mask != ignore)
    return np.asarray(colours[np.where(is_labelled, mask.astype(np.int64), classes)])


def channels_last(values: np.ndarray, area: tuple[int, ...]) -> np.ndarray | None:
    """Give H×W×C, from that, C×H×W or H×W, or None if these values do not cover the area."""
    if values.shape[:2] == area and values.ndim <= 3:
        return np.atleast_3d(values)
    return np.moveaxis(values, 0, 2) if values.shape[1:] == area else None


def as_picture(values: np.ndarray, area: tuple[int, ...]) -> np.ndarray | None:
    """Show an input in RGB: its first three channels, or else its first as grey."""
    if (pixels := channels_last(values, area)) is None:
        return None
    return as_bytes(pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]])


def predicted_mask(outputs: np.ndarray, area: tuple[int, ...], classes: int) -> np.ndarray | None:
    """Read a score for each class, or one logit or probability for the second of two classes."""
    scores = channels_last(outputs, area)
    if scores is None or (scores.shape[2], classes) not in ((classes, classes), (1, 2)):
        return None
    if scores.shape[2] > 1:
        return np.asarray(scores.argmax(2))
    return np.asarray(scores[..., 0] > (0.5 if scores.min() >= 0 and scores.max() <= 1 else 0))
