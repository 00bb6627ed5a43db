import io
import os
import struct
import zlib

import numpy as np
import pytest
from data.originals import noise, picture
from PIL import Image

from crosstrain.data.sources.decoding import Broken, decode

COLOUR = noise(6, 8, 3)
GREY = noise(6, 8, 1)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


def assert_decodes(content, expected):
    np.testing.assert_array_equal(decode(content), expected, strict=True)


@pytest.mark.parametrize("format", ["PNG", "BMP", "WEBP", "TIFF", "PPM", "JPEG2000"])
def test_the_content_decides_the_format_whatever_the_name(tmp_path, format):
    (tmp_path / "a.jpg").write_bytes(encoded(picture(COLOUR), format, lossless=True))
    assert_decodes(str(tmp_path / "a.jpg"), COLOUR)


# How a camera stores an upright scene under each orientation, from the EXIF standard.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = picture(STORED[orientation](COLOUR))
    assert_decodes(encoded(stored, format, exif=exif, lossless=True), COLOUR)


def test_a_phone_jpeg_is_turned_upright():
    scene = np.kron(noise(2, 3, 3), np.ones((8, 8, 1), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(picture(STORED[6](scene)), "JPEG", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(decode(content).astype(int), scene, atol=2)


def test_damaged_exif_does_not_break_a_photo():
    assert_decodes(encoded(picture(COLOUR), exif=b"Exif\0\0nonsense"), COLOUR)


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP"])
def test_a_palette_gives_its_colours_and_not_its_indices(format):
    image = picture(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(COLOUR.tobytes())
    assert_decodes(encoded(image, format), COLOUR)


def test_grey_and_one_bit_images_have_one_channel():
    assert_decodes(encoded(picture(GREY)), GREY)
    assert_decodes(encoded(picture(GREY > 127)), np.uint8(255) * (GREY > 127))


@pytest.mark.parametrize("pixels", [COLOUR, GREY], ids=["colour", "grey"])
def test_opaque_pixels_are_kept_and_transparent_ones_are_white(pixels):
    alpha = np.full((6, 8, 1), 255, np.uint8)
    alpha[0] = 0
    assert_decodes(encoded(picture(np.dstack([pixels, alpha]))), np.where(alpha, pixels, 255))


def test_cmyk_gives_the_original_colours():
    inks = np.dstack([255 - COLOUR, np.zeros((6, 8), np.uint8)])
    assert_decodes(encoded(Image.frombytes("CMYK", (8, 6), inks.tobytes()), "TIFF"), COLOUR)
    flat = Image.new("CMYK", (8, 8), (55, 155, 225, 0))
    np.testing.assert_allclose(
        decode(encoded(flat, "JPEG", quality=100))[3, 3], (200, 100, 30), atol=2
    )


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(format):
    assert_decodes(encoded(picture(GREY.astype(np.uint16) * 257), format), GREY)


@pytest.mark.parametrize(("pixels", "colour_type"), [(COLOUR, 2), (GREY, 0)])
def test_a_sixteen_bit_png_from_another_writer_is_scaled(pixels, colour_type):
    rows = [row.tobytes() for row in (pixels.astype(np.uint16) * 257).astype(">u2")]
    assert_decodes(png(8, 6, 16, colour_type, rows), pixels)


def test_a_float_tiff_is_read_only_when_its_range_is_plain():
    assert_decodes(encoded(picture(GREY / np.float32(255)), "TIFF"), GREY)
    assert "unknown range" in decode(encoded(picture(GREY * np.float32(9)), "TIFF")).cause


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "WEBP", "GIF", "TIFF"])
@pytest.mark.parametrize("quickly", [False, True])
def test_a_truncated_file_is_broken(format, quickly):
    content = encoded(picture(noise(64, 64, 3)), format)
    for length in (10, len(content) // 2, len(content) * 9 // 10):
        assert isinstance(decode(content[:length], quickly=quickly), Broken)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (png(20_000, 20_000, 8, 0, []), "more than 250,000,000 pixels"),
    ],
    ids=["empty", "html", "postscript", "heic", "lfs", "too large"],
)
def test_a_broken_file_says_why(content, cause):
    assert cause in decode(content).cause


def test_a_200_megapixel_photo_is_within_the_limit():
    assert "pixels, which" not in decode(png(16_320, 12_240, 1, 0, [])).cause


def test_a_pipe_with_the_name_of_an_image_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    assert decode(str(tmp_path / "a.png")) == Broken("not a file")
