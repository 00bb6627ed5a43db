"""Images that hold more than eight bits of colour, or that preparing would ruin."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from data.originals import noise, picture, prepared, refusal

GREY, COLOUR = noise(8, 8, 1), noise(8, 8, 3)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(values, extra=None):
    """Pillow writes no TIFF of these kinds."""
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 2 if bands < 5 else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: values.nbytes}
    tags |= {338: extra} if extra is not None else {}
    tags |= {339: 3 if values.dtype.kind == "f" else 1}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    return start + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


def deep_png(values):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (*parts, b"IEND")))


@pytest.fixture
def folder_of(tmp_path):
    def write(content, suffix="tif"):
        for name in (f"{label}/{number}.{suffix}" for label in "ab" for number in range(3)):
            (file := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return tmp_path / "d"

    return write


def twelve_bits(pixels):
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


@pytest.mark.parametrize(
    ("content", "pixels"),
    [
        (encoded(picture(twelve_bits(GREY)), "TIFF"), GREY),
        (tiff(twelve_bits(COLOUR)), COLOUR),
        (deep_png(twelve_bits(COLOUR)), COLOUR),
    ],
    ids=["grey", "colour tiff", "colour png"],
)
def test_twelve_bits_in_sixteen_are_refused_and_pixel_range_keeps_them(
    tmp_path, folder_of, content, pixels
):
    assert "`pixel_range: [0, 4095]`" in refusal(tmp_path, folder=folder_of(content))
    found = prepared(tmp_path, folder=folder_of(content), pixel_range=[0, 4095])
    np.testing.assert_array_equal(found.inputs["test"][0], pixels)
    assert "pixel_range" not in found.warnings
    assert (
        "widen it" in prepared(tmp_path, folder=folder_of(content), pixel_range=[0, 255]).warnings
    )


def test_arrays_take_a_pixel_range_too(tmp_path):
    images = noise(6, 8, 8, 1)
    np.savez(
        file := tmp_path / "a.npz",
        x=twelve_bits(images),
        y=[0, 1] * 3,
        x_test=twelve_bits(images[:2]),
        y_test=[0, 1],
    )
    assert "`pixel_range: [0, 4095]`" in prepared(tmp_path, npz=file).warnings
    np.testing.assert_array_equal(
        prepared(tmp_path, npz=file, pixel_range=[0, 4095]).inputs["train"], images
    )


WHITE = np.dstack([np.full((8, 8, 3), 255, np.uint8), GREY])
PAGES = {"save_all": True, "append_images": [picture(GREY)] * 2}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (encoded(picture(GREY), "TIFF", **PAGES), "only the first of several pages"),
        (tiff(noise(8, 8, 4), extra=2), "the last band is taken as transparency"),
        (tiff(noise(8, 8, 4), extra=0), "a fourth band is left out"),
    ],
    ids=range(3),
)
def test_pixels_that_are_lost_get_a_warning(tmp_path, folder_of, content, words):
    assert f"in 6 of 6 images, {words}" in prepared(tmp_path, folder=folder_of(content)).warnings


def test_the_options_that_the_warnings_name_keep_the_pixels(tmp_path, folder_of):
    white = folder_of(encoded(picture(WHITE), "PNG"))
    assert "in 6 of 6 images, all is blank" in refusal(tmp_path, folder=white)
    found = prepared(tmp_path, folder=white, background="black")
    np.testing.assert_array_equal(found.inputs["test"][0], GREY.repeat(3, 2))
    wide = folder_of(encoded(picture(noise(4, 12, 3)), "PNG"))
    assert "`fit: pad`" in prepared(tmp_path, folder=wide, size=4, fit="crop").warnings
    assert "images," not in prepared(tmp_path, folder=wide, size=4, fit="pad").warnings


JPEG = encoded(picture(GREY), "JPEG")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (tiff(noise(8, 8, 13).astype(np.uint16)), "a TIFF with 13 bands of 16-bit integers"),
        (tiff(COLOUR.astype(np.float32)), "a TIFF with 3 bands of 32-bit floats"),
        (JPEG.replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c"), "a 12-bit JPEG"),
    ],
    ids=range(3),
)
def test_a_sound_file_of_another_kind_is_named_once_with_the_way_out(
    tmp_path, folder_of, content, kind
):
    (line,) = refusal(tmp_path, folder=folder_of(content)).splitlines()
    assert kind in line and "`npz`" in line


def test_an_iphone_s_photos_are_read_upright(tmp_path, folder_of):
    """The file holds this picture on its side, with the EXIF orientation 6."""
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 200, 30, 30
    content = Path(__file__).with_name("turned.heic").read_bytes()
    found = prepared(tmp_path, folder=folder_of(content, "HEIC")).inputs["test"][0]
    assert np.abs(found.astype(int) - upright).mean() < 4
