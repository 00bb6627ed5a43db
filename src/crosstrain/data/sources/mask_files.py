"""From a mask's file to a whole number for each pixel: a grey level, an index or a colour."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from crosstrain.data.sources.decoding import Broken, load_upright, read_image

COLOUR = 1 << 32
"""A colour that is no grey has this value plus its 24 bits."""
_MOST_IN_A_MASK = 100
_EDGE = range(48, 208)
"""The grey levels that are neither nearly black nor nearly white."""
Storage = Literal["levels", "indices", "jpeg"]


class Mask(NamedTuple):
    values: np.ndarray
    storage: Storage
    palette: dict[int, int]
    """The value that shows for each index in use."""
    turn: Literal["copied", "doubtful"] | None = None
    """Set where only its image has an EXIF orientation, which a mask's size can show to apply."""


def read_mask(image: str, mask: str, *, by_colour: bool = False) -> Mask | Broken:
    """Read a mask as its image is shown. `by_colour` reads a palette's colours, not its indices."""
    found = read_image(image, _geometry)
    # A broken image is named, with the cause, when it is decoded.
    geometry = None if isinstance(found, Broken) else found
    return read_image(mask, partial(_mask, geometry=geometry, by_colour=by_colour))


def _geometry(image: Image.Image, _: IO[bytes]) -> tuple[tuple[int, int], int]:
    """Give an image's upright size, and the EXIF orientation that makes it so."""
    orientation = _orientation(image)
    if orientation > 4:
        # Some of Pillow's readers give the size before the turn, and some the size after it.
        load_upright(image)
    return image.size, orientation


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo whose metadata is damaged as it is stored.
        return 1


def _mask(
    image: Image.Image, _: IO[bytes], geometry: tuple[tuple[int, int], int] | None, by_colour: bool
) -> Mask | Broken:
    has_orientation, is_jpeg = _orientation(image) > 1, image.format in ("JPEG", "MPO")
    load_upright(image)
    size, orientation = geometry or (image.size, 1)
    turn: Literal["copied", "doubtful"] | None = None
    if orientation > 1 and not has_orientation:
        if orientation > 4 and image.size == size[::-1] != size:
            image, turn = image.copy(), "copied"
            image.getexif()[ExifTags.Base.Orientation] = orientation
            load_upright(image)
        elif orientation <= 4 or size[0] == size[1]:
            turn = "doubtful"
    if image.size != size:
        return Broken(
            f"its size is not its image's ({image.height}×{image.width} and {size[1]}×{size[0]}, "
            "as height × width)"
        )
    if image.mode == "P" and not by_colour:
        indices = np.asarray(image)
        colours = np.zeros((256, 3), np.uint8)
        listed = image.getpalette() or []
        colours.flat[: len(listed)] = listed
        used = np.flatnonzero(np.bincount(indices.ravel()))
        palette = dict(zip(used.tolist(), _packed(colours[used]).tolist(), strict=True))
        return Mask(indices, "indices", palette, turn)
    if image.mode == "1":
        return Mask(np.asarray(image).astype(np.uint8), "indices", {}, turn)
    is_grey = image.mode == "L" or image.mode.startswith(("I", "F"))
    values = np.asarray(image) if is_grey else _shown(np.asarray(image.convert("RGBA")))
    if is_grey and not ((values >= 0) & (values < 2**31) & (values % 1 == 0)).all():
        return Broken("its values are not all whole numbers from 0 up")
    values = values if values.dtype == np.uint8 else values.astype(np.int64)
    return Mask(values, "jpeg" if is_jpeg else "levels", {}, turn)


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if (is_grey := (red == green) & (green == blue)).all():
        return np.asarray(red)
    return np.where(is_grey, red, COLOUR + rgb @ np.array([1 << 16, 1 << 8, 1]))


def _shown(rgba: np.ndarray) -> np.ndarray:
    """Transparent pixels are background, and a mask may be drawn in transparency alone."""
    alpha = rgba[..., 3]
    values = np.where(alpha > alpha.max() // 2, _packed(rgba[..., :3]), 0)
    return values if values.any() or alpha.min() == alpha.max() else alpha


@dataclass
class Census:
    """What some masks hold. A value's file is the first that has it."""

    files: dict[int, str] = field(default_factory=dict)
    pixels: dict[int, np.ndarray] = field(default_factory=dict)
    """For each value, how many pixels have it, and how many of those are inside a region of it."""
    contents: set[tuple[Storage, frozenset[int]]] = field(default_factory=set)
    """How each mask is stored, with which of 0, 1 and 255 it has. Any other value shows as 2."""
    palette: set[tuple[int, int]] = field(default_factory=set)
    examples: dict[str, str] = field(default_factory=dict)
    """The first file with each trait: `jpeg`, `crowded`, `grey_region`, or a `Mask.turn`."""

    def count(self, mask: Mask, file: str) -> None:
        values = mask.values
        found = _counts(values)
        inner = values[:-1, :-1]
        flat = _counts(inner[(inner == values[1:, :-1]) & (inner == values[:-1, 1:])])
        few = frozenset(value if value in (0, 1, 255) else 2 for value in found)
        traits = {
            "jpeg": mask.storage == "jpeg",
            "crowded": len(found) > _MOST_IN_A_MASK and mask.storage != "indices",
            "grey_region": _has_region((values >= _EDGE.start) & (values < _EDGE.stop)),
            str(mask.turn): bool(mask.turn),
        }
        self.add(
            Census(
                dict.fromkeys(found, file),
                {v: np.array([n, flat.get(v, 0)]) for v, n in found.items()},
                {(mask.storage, few)},
                set(mask.palette.items()),
                {trait: file for trait, holds in traits.items() if holds},
            )
        )

    def add(self, other: "Census") -> None:
        for value, counts in other.pixels.items():
            self.files.setdefault(value, other.files[value])
            self.pixels[value] = self.pixels.get(value, 0) + counts
        self.contents |= other.contents
        self.palette |= other.palette
        self.examples = other.examples | self.examples

    @property
    def has_shuffled_palettes(self) -> bool:
        """GIF writers and PNG optimisers renumber each file's colours, so those are the classes."""
        indices, colours = ({pair[n] for pair in self.palette} for n in (0, 1))
        if self.palette and max(self.pixels) >= COLOUR:
            return True
        is_grey = all(colour < COLOUR for colour in colours)
        return len(self.palette) > len(indices) and (is_grey or len(self.palette) > len(colours))

    @property
    def blurred(self) -> str | None:
        """Name a mask that compression or antialiasing has given values between its classes'."""
        if file := self.examples.get("jpeg") or self.examples.get("crowded"):
            return file
        thin = [value for value, (count, flat) in self.pixels.items() if flat < count / 4]
        is_numbered = all(value < 64 for value in self.pixels if value != 255)
        is_numbered |= all(storage == "indices" for storage, _ in self.contents)
        if is_numbered or len(thin) <= max(2, len(self.pixels) / 2):
            return None
        return self.files[thin[0]] if self.share(thin) < 0.5 else None

    @property
    def is_black_and_white(self) -> bool:
        """Whether other greys lie only along edges."""
        has_greys = "grey_region" in self.examples or self.share(_EDGE) > 0.25
        return _EDGE.stop <= max(self.pixels) <= 255 and not has_greys

    def share(self, values: Iterable[int]) -> float:
        counts = {value: int(count) for value, (count, _) in self.pixels.items()}
        return sum(counts.get(value, 0) for value in values) / sum(counts.values())


def _counts(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:
        found = np.flatnonzero(counts := np.bincount(values.ravel()))
        counts = counts[found]
    else:
        found, counts = np.unique(values, return_counts=True)
    # A photograph's colours would fill the memory, and a few thousand show what it is.
    return dict(zip(found[-4096:].tolist(), counts[-4096:].tolist(), strict=True))


def _has_region(pixels: np.ndarray) -> bool:
    """Say whether a square of 4×4 of these pixels is true, which no mere edge fills."""
    for _ in range(3):
        pixels = pixels[1:, 1:] & pixels[:-1, 1:] & pixels[1:, :-1] & pixels[:-1, :-1]
    return bool(pixels.any())
