import random

import numpy as np
import pytest
from scipy.signal import correlate2d

from crosstrain.backends.api import odd_runs
from crosstrain.backends.fourier import transforms
from crosstrain.models.nodes import Conv, Pads


@pytest.mark.parametrize("seed", range(60))
def test_the_fourier_matrices_correlate_as_scipy_does(seed):
    draw, rng = random.Random(seed).randint, np.random.default_rng(seed)
    size, stride = draw(1, 6), draw(1, 3)
    pads = Pads(*(draw(0, size + 1) for _ in range(4)))
    height, width = (draw(max(1, size - sum(pair)), 12) for pair in (pads[:2], pads[2:]))
    image, kernel = rng.normal(size=(height, width)), rng.normal(size=(size, size))
    expected = correlate2d(np.pad(image, (pads[:2], pads[2:])), kernel, "valid")[::stride, ::stride]
    shapes = {"in_shape": (height, width, 1), "out_shape": (*expected.shape, 1)}
    window = {"size": size, "stride": stride, "pads": pads, "same": False}
    t = transforms(Conv(name="c", **shapes, **window, groups=1, bias=False, l2=0, init=None))

    seen = (t.across @ image.T).reshape(-1, 2 * height) @ t.down.T
    products = seen * (t.kernel @ kernel.T.ravel()).reshape(seen.shape)
    found = t.back_across @ (products @ t.back_down.T).reshape(-1, len(expected))
    np.testing.assert_allclose(found.T, expected, atol=1e-12)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 8])
def test_parts_take_every_example_once_and_are_nearly_even(count):
    for length in range(1, 300):
        parts = [list(range(length)[run]) for run in odd_runs(length, count)]
        assert [row for part in parts for row in part] == list(range(length))
        assert max(map(len, parts)) - min(map(len, parts)) <= 2
        assert parts[0]
