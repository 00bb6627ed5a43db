"""From an image file, whatever wrote it, to the pixels that a viewer shows."""

import importlib
import io
import logging
import os
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from crosstrain.data.sources.pixel_checks import PixelLoss, PixelStats
from crosstrain.data.sources.source import Form, Range
from crosstrain.wording import counted

# Pillow would print its own line for each file that a message here explains.
logging.getLogger(TiffImagePlugin.__name__).disabled = True
MISSING, EMPTY, DAMAGED = "no such file", "the file is empty", "truncated or damaged"
UNKNOWN = "not an image, or in a format that cannot be read"
MAX_PIXELS = 250_000_000
# Pillow warns above this number and refuses above twice as many.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# Not all that Pillow knows: some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
Read = TypeVar("Read")


@dataclass(frozen=True)
class Broken:
    cause: str


def decode(
    image: str | bytes,
    form: Form | None = None,
    stats: PixelStats | None = None,
    *,
    quickly: bool = False,
) -> np.ndarray | Broken:
    """Return uint8 H×W×1 or H×W×3, from a path or a file's bytes. `quickly` may shrink it."""
    seen = stats or PixelStats()

    def pixels(opened: Image.Image, file: IO[bytes]) -> np.ndarray | Broken:
        if quickly:
            opened.draft(None, (1, 1))
        seen.images += 1
        seen.counts.update(_unread_parts(opened))
        return _pixels(opened, file, form or Form(), seen)

    return read_image(image, pixels)


def read_image(image: str | bytes, read: Callable[[Image.Image, IO[bytes]], Read]) -> Read | Broken:
    """Open an image for `read`, or say why it cannot be read."""
    try:
        if isinstance(image, bytes):
            return _decode(io.BytesIO(image), read)
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(os.stat(image).st_mode):  # noqa: PTH116 (Path is several times slower)
            return Broken("not a file")
        with open(image, "rb") as file:  # noqa: PTH123
            return _decode(file, read)
    except FileNotFoundError:
        return Broken("a link to nothing" if os.path.lexists(image) else MISSING)
    except OSError as error:
        return Broken(str(error.strerror).lower())


def _decode(file: IO[bytes], read: Callable[[Image.Image, IO[bytes]], Read]) -> Read | Broken:
    start = file.read(32)
    if not start:
        return Broken(EMPTY)
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(_open(file), file)
    except Image.DecompressionBombError:
        return Broken(f"has more than {MAX_PIXELS:,} pixels, which is the limit; shrink it")
    except UnidentifiedImageError:
        return Broken(_unread_kind(file, start) or _what_it_is(start))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise errors of nearly every kind.
        return Broken(f"{DAMAGED} ({error})")


def _open(file: IO[bytes]) -> Image.Image:
    file.seek(8)
    is_heic = file.read(4) in _HEIC_BRANDS
    if is_heic:
        # Only now, since it loads a video codec.
        importlib.import_module("pi_heif").register_heif_opener(decode_threads=1)
    try:
        return Image.open(file, formats=("HEIF", *_FORMATS) if is_heic else _FORMATS)
    except KeyError:  # This Pillow was built without the last formats, and no other matched.
        raise UnidentifiedImageError from None


def _unread_kind(file: IO[bytes], start: bytes) -> str | None:
    """Describe an undamaged file of a kind that Pillow does not read."""
    way_out = "which cannot be read; save the images as arrays in an `npz`"
    file.seek(0)
    with suppress(Exception), warnings.catch_warnings(action="error"):
        if start.startswith(b"\xff\xd8"):
            try:
                JpegImagePlugin.JpegImageFile(file)
            except SyntaxError as error:
                return f"a 12-bit JPEG, {way_out}" if "12-bit" in str(error) else None
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if 43 in start[2:4] else 8])
        file.seek(tags.next)
        tags.load(file)
        bits, kinds = tags[ExifTags.Base.BitsPerSample], tags.get(ExifTags.Base.SampleFormat, (1,))
        values = {2: "signed integers", 3: "floats"}.get(kinds[0], "integers")
        bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
        return f"a TIFF with {counted(bands, 'band')} of {bits[0]}-bit {values}, {way_out}"
    return None


def _unread_parts(image: Image.Image) -> list[PixelLoss]:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return []
    found = [PixelLoss.BAND] if image.tag_v2.get(ExifTags.Base.ExtraSamples) == (0,) else []
    if image.is_animated:
        size = image.size
        with suppress(Exception):
            image.seek(1)
            # A smaller page is only a preview.
            if image.size == size:
                found.append(PixelLoss.PAGES)
        image.seek(0)
    return found


def _what_it_is(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "not an image but a Git LFS pointer; run git lfs pull"
    if start.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF")) or start[4:10] == b"ftyphe":
        return f"{DAMAGED} (in its header)"
    return UNKNOWN


def load_upright(image: Image.Image) -> None:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # Viewers show a photo whose metadata is damaged as it is stored.
        return


def _pixels(
    image: Image.Image, file: IO[bytes], form: Form, stats: PixelStats
) -> np.ndarray | Broken:
    is_deep = _other_byte(image) is not None
    load_upright(image)
    if is_deep and image.mode == "RGB":
        high = np.asarray(image)
        if form.pixel_range:
            return _stretched(high * np.uint16(256) + _low_bytes(file), form.pixel_range, stats)
        stats.highest = max(stats.highest, int(high.max()) * 256 + 255)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)[..., None]
        if form.pixel_range and np.isfinite(values).all():
            return _stretched(values, form.pixel_range, stats)
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
            stats.highest = max(stats.highest, int(values.max()))
            return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
        if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
            return Broken("signed or 32-bit values of unknown range; set `pixel_range`")
        return np.asarray(np.rint(values * 255), np.uint8)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = _over_background(image.convert("RGBA"), form, stats)
    values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    return _stretched(values, form.pixel_range, stats) if form.pixel_range else values


def _over_background(image: Image.Image, form: Form, stats: PixelStats) -> Image.Image:
    """Show the background through transparent pixels, whose own colours are arbitrary."""
    shown = Image.alpha_composite(Image.new("RGBA", image.size, form.background), image)
    opacities = image.getchannel("A").histogram()
    if max(opacities) < sum(opacities) and shown.getcolors(1):
        stats.counts[PixelLoss.BLANK] += 1
    elif sum(opacities[1:-1]) > sum(opacities) / 2:
        stats.counts[PixelLoss.TRANSPARENCY] += 1
    return shown


def _stretched(values: np.ndarray, pixel_range: Range, stats: PixelStats) -> np.ndarray:
    low, high = pixel_range
    stats.counts[PixelLoss.CLIPPED] += int(((values < low) | (values > high)).mean() > 0.5)
    return np.rint((values - float(low)) * (255 / (high - low))).clip(0, 255).astype(np.uint8)


def _other_byte(image: Image.Image) -> list[Any] | None:
    """Pillow keeps the high byte of 16-bit colour. With these tiles it keeps the low one."""
    tiles, native = [], "L" if sys.byteorder == "little" else "B"
    for tile in getattr(image, "tile", ()):
        layout, *rest = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not str(layout).startswith("RGB;16"):
            return None
        other = "RGB;16B" if str(layout).replace("N", native) == "RGB;16L" else "RGB;16L"
        tiles.append(tile._replace(args=(other, *rest) if rest else other))
    return tiles or None


def _low_bytes(file: IO[bytes]) -> np.ndarray:
    image: Any = _open(file)
    image.tile = _other_byte(image)
    load_upright(image)
    return np.asarray(image)
