import numpy as np
import pytest

from crosstrain.graph import draws

KEYS = np.random.default_rng(0).integers(draws.PRIME, size=(64, 2))


def masks(purpose):
    drawn = draws.draws(KEYS[:, :1], KEYS[:, 1:], np.arange(20_000), purpose)
    return draws.is_below(drawn, 0.7)


def test_a_mask_keeps_its_share_with_no_pattern_between_values_examples_or_layers():
    kept, other = masks("net/0"), masks("net/1")
    noise = 4 / np.sqrt(kept.size)
    assert kept.mean() == pytest.approx(0.7, abs=noise)
    neighbours = [np.roll(kept, lag, 1) for lag in (1, 2, 3, 64, 4096)]
    for each in (*neighbours, np.roll(kept, 1, 0), other):
        assert abs(np.corrcoef(kept.ravel(), each.ravel())[0, 1]) < noise
