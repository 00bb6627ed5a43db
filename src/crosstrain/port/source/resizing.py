"""Tell from its matrices which of the usual conventions a resize follows."""

from collections.abc import Callable, Iterable

import numpy as np


def _centres(old: int, new: int) -> np.ndarray:
    return (np.arange(new) + 0.5) * old / new - 0.5


def _corners(old: int, new: int) -> np.ndarray:
    return np.arange(new) * (old - 1) / max(new - 1, 1)


def _nearest(places: np.ndarray, old: int) -> np.ndarray:
    return np.eye(old)[np.minimum(places, old - 1)]


def _linear(places: np.ndarray, old: int) -> np.ndarray:
    return np.maximum(1 - abs(places.clip(0, old - 1)[:, None] - np.arange(old)), 0)


def _cubic(places: np.ndarray, old: int) -> np.ndarray:
    """PyTorch's and Paddle's, which repeats the edge."""
    taps = np.floor(places)[:, None].astype(int) + np.arange(-1, 3)
    d = abs(taps - places[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, (((d - 5) * d + 8) * d - 4) * -0.75)
    return (np.eye(old)[taps.clip(0, old - 1)] * weights[..., None]).sum(1)


_MATRICES: dict[str, Callable[[int, int], np.ndarray]] = {
    "nearest": lambda old, new: _nearest(np.arange(new) * old // new, old),
    "nearest-exact": lambda old, new: _nearest((2 * np.arange(new) + 1) * old // (2 * new), old),
    "bilinear": lambda old, new: _linear(_centres(old, new), old),
    "bilinear-aligned": lambda old, new: _linear(_corners(old, new), old),
    "bicubic": lambda old, new: _cubic(_centres(old, new), old),
    "bicubic-aligned": lambda old, new: _cubic(_corners(old, new), old),
}
KINDS = tuple(_MATRICES)


def kind_of(matrices: Iterable[np.ndarray]) -> set[str]:
    """Several conventions may fit, as the two kinds of `nearest` do for a whole factor."""
    own = list(matrices)
    return {
        kind
        for kind, made in _MATRICES.items()
        if all(np.allclose(each, made(*each.shape[::-1]), 0, 1e-4) for each in own)
    }
