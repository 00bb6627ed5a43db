"""From an image file, whatever wrote it, to the pixels that a viewer shows."""

import io
import os
import stat
import warnings
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 250_000_000
# Pillow warns above this number and refuses above twice as many.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# Not all that Pillow knows: some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Broken:
    cause: str


def decode(image: str | bytes, *, quickly: bool = False) -> np.ndarray | Broken:
    """Return uint8 H×W×1 or H×W×3, from a path or a file's bytes. `quickly` may shrink it."""
    try:
        if isinstance(image, bytes):
            return _decode(io.BytesIO(image), quickly)
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(os.stat(image).st_mode):  # noqa: PTH116 (Path is several times slower)
            return Broken("not a file")
        with open(image, "rb") as file:  # noqa: PTH123
            return _decode(file, quickly)
    except FileNotFoundError:
        return Broken("a link to nothing" if os.path.lexists(image) else "no such file")
    except OSError as error:
        return Broken(str(error.strerror).lower())


def _decode(file: IO[bytes], quickly: bool) -> np.ndarray | Broken:
    start = file.read(32)
    if not start:
        return Broken("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(file)
            if quickly:
                image.draft(None, (1, 1))
            image.load()
            return _pixels(_upright(image), image.format)
    except Image.DecompressionBombError:
        return Broken(f"has more than {MAX_PIXELS:,} pixels, which is the limit; shrink it")
    except UnidentifiedImageError:
        return Broken(_what_it_is(start))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of nearly every kind.
        return Broken(f"truncated or damaged ({error})")


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except KeyError:  # This Pillow was built without the last formats, and no other matched.
        raise UnidentifiedImageError from None


def _what_it_is(start: bytes) -> str:
    if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftyphevc"):
        return "a HEIC photo, which cannot be read; convert it to JPEG or PNG"
    if start.startswith(b"version https://git-lfs"):
        return "not an image but a Git LFS pointer; run git lfs pull"
    if start.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF")):
        return "truncated or damaged (in its header)"
    return "not an image, or in a format that cannot be read"


def _upright(image: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo whose metadata is damaged as it is stored.
        return image
    return image if turn is None else image.transpose(turn)


def _pixels(image: Image.Image, format_name: str | None) -> np.ndarray | Broken:
    if image.mode.startswith("I;16") or (image.mode == "I" and format_name != "TIFF"):
        return ((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8)[..., None]
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
            return Broken("signed or 32-bit values of unknown range; save it with 8 or 16 bits")
        return np.asarray(np.rint(values * 255), np.uint8)[..., None]
    is_grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, and no viewer shows it.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if is_grey else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
