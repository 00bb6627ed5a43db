import numpy as np
import pytest
from data.originals import noise

from crosstrain.data.sources.fitting import conform
from crosstrain.data.sources.source import Form


def triangle_weights(old, new):
    """Bilinear with antialiasing, from its definition."""
    scale = old / new
    distance = np.abs((np.arange(new)[:, None] + 0.5) * scale - (np.arange(old) + 0.5))
    weights = np.maximum(0, 1 - distance / max(scale, 1))
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("size", [(5, 4), (30, 41)])
def test_stretch_is_bilinear_with_antialiasing(channels, size):
    image = noise(17, 23, channels)
    rows, columns = triangle_weights(17, size[0]), triangle_weights(23, size[1])
    expected = np.einsum("ah,bw,hwc->abc", rows, columns, image)
    # Each of the two passes rounds to a whole number.
    np.testing.assert_allclose(conform(image, Form(size)), expected, atol=1.001)


def test_crop_keeps_the_middle():
    image = noise(4, 10, 3)
    np.testing.assert_array_equal(conform(image, Form((4, 4), "crop")), image[:, 3:7])


def test_pad_centres_the_image_on_black():
    image = noise(4, 10, 3)
    expected = np.pad(image, ((3, 3), (0, 0), (0, 0)))
    np.testing.assert_array_equal(conform(image, Form((10, 10), "pad")), expected)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_a_very_thin_image_fits(fit):
    fitted = conform(np.full((1, 500, 1), 9, np.uint8), Form((8, 8), fit))
    assert (fitted.shape, fitted.max()) == ((8, 8, 1), 9)
