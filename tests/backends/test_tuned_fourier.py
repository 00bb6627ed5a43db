import random

import numpy as np
import pytest
from scipy.signal import correlate2d

from crosstrain.graph.rewrites.fourier import transforms
from crosstrain.graph.rewrites.windows import Window


@pytest.mark.parametrize("seed", range(60))
def test_the_fourier_matrices_correlate_as_scipy_does(seed):
    draw, rng = random.Random(seed).randint, np.random.default_rng(seed)
    size, stride = draw(1, 6), draw(1, 3)
    pads = tuple(draw(0, size + 1) for _ in range(4))
    height, width = (draw(max(1, size - sum(pair)), 12) for pair in (pads[:2], pads[2:]))
    image, kernel = rng.normal(size=(height, width)), rng.normal(size=(size, size))
    expected = correlate2d(np.pad(image, (pads[:2], pads[2:])), kernel, "valid")[::stride, ::stride]
    t = transforms(Window((height, width, 1), (*expected.shape, 1), size, stride, pads))

    seen = (t.across @ image.T).reshape(-1, 2 * height) @ t.down.T
    products = seen * (t.kernel @ kernel.T.ravel()).reshape(seen.shape)
    found = t.back_across @ (products @ t.back_down.T).reshape(-1, len(expected))
    np.testing.assert_allclose(found.T, expected, atol=1e-12)
