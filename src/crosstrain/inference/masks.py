"""Write predicted masks as PNG files, with the size of each image and the dataset's own values."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from crosstrain.data.mask_pictures import channels_last, class_colours, predicted_mask
from crosstrain.errors import CrosstrainError
from crosstrain.files import replacing
from crosstrain.results.records import Manifest

SIGNATURE = "crosstrain predict"
"""A file of predictions carries this, and no other file is ever replaced."""
_Size = tuple[int, ...]


def mask_files(names: Sequence[str], images: Collection[str], folder: Path) -> list[Path]:
    """An image keeps its name and its subfolder. A row of an array gets its index."""
    paths = {name: Path(os.path.abspath(name)) for name in names if name in images}  # noqa: PTH100
    root = os.path.commonpath([each.parent for each in paths.values()] or [Path()])
    stems = {name: each.relative_to(root).with_suffix("") for name, each in paths.items()}
    sharing, files, seen = Counter(stems.values()), [], Counter[str]()
    for name in names:
        if name in stems:
            stem = str(stems[name]) + (paths[name].suffix if sharing[stems[name]] > 1 else "")
        else:
            source, _, index = name.removesuffix("]").rpartition("[")
            stem = f"{Path(source).stem if Path(source).is_file() else 'example'}-{index}"
        seen[stem.casefold()] += 1
        again = f"-{count}" if (count := seen[stem.casefold()]) > 1 else ""
        files.append(folder / f"{stem}{again}.png")
    if foreign := next((file for file in files if file.exists() and not _is_ours(file)), None):
        raise CrosstrainError(f"{foreign}: is no earlier prediction; choose another --output")
    return files


def _is_ours(file: Path) -> bool:
    with suppress(OSError), Image.open(file) as image:
        return image.info.get("Software") == SIGNATURE
    return False


def at_own_size(
    outputs: np.ndarray, area: _Size, classes: int, size: _Size, fit: str
) -> np.ndarray:
    """Undo `fit`, and give each pixel's class, or -1 where the image was cropped away.

    The scores are resized, not the classes, so that edges do not become steps.
    """
    mask, scores = predicted_mask(outputs, area, classes), channels_last(outputs, area)
    assert mask is not None and scores is not None
    if size == area:
        return mask
    scales = [small / large for small, large in zip(area, size, strict=True)]
    seen, covered = _centred(area, area), _centred(size, size)
    if fit == "pad":
        seen = _centred(area, (each * min(scales) for each in size))
    elif fit == "crop":
        covered = _centred(size, (each / max(scales) for each in area))
    found, best = np.full(size, -1, np.int32), np.full(size, -np.inf, np.float32)[covered]
    for each in np.unique(mask[seen]):
        plane = scores[..., each] if scores.shape[2] == classes else mask == each
        small = Image.fromarray(plane[seen].astype(np.float32))
        large = np.asarray(small.resize(best.shape[::-1], Image.Resampling.BILINEAR))
        found[covered][large > best] = each
        np.maximum(best, large, out=best)
    return found


def _centred(outer: _Size, inner: Iterable[float]) -> tuple[slice, ...]:
    lengths = [max(1, round(each)) for each in inner]
    starts = (round((whole - part) / 2) for whole, part in zip(outer, lengths, strict=True))
    return tuple(slice(at, at + length) for at, length in zip(starts, lengths, strict=True))


def write_mask(mask: np.ndarray, manifest: Manifest, file: Path) -> None:
    """A palette shows the classes, and leaves their values as the training masks have them."""
    classes, has_values = manifest.classes, not manifest.fields
    if has_values and classes[0].startswith("#"):
        colours = [list(bytes.fromhex(name[1:])) for name in (*classes, classes[0])]
        image = Image.fromarray(np.array(colours, np.uint8)[mask])
    else:
        values = list(map(int, classes)) if has_values else list(range(len(classes)))
        pixels = np.array([*values, values[0] if manifest.ignore is None else manifest.ignore])[
            mask
        ]
        if max(values) > 255 or pixels.max() > 255:
            image = Image.fromarray(pixels.astype(np.uint16))
        else:
            image = Image.fromarray(pixels.astype(np.uint8))
            if values == list(range(len(values))):
                shown = class_colours(len(values))[1:] if len(values) > 2 else []
                palette = [(0, 0, 0), *shown, *[(255, 255, 255)] * (255 - len(shown))]
                image.putpalette([level for colour in palette for level in colour])
    (notes := PngInfo()).add_text("Software", SIGNATURE)
    with replacing(file) as draft:
        image.save(draft, "PNG", pnginfo=notes)
