"""Which input each tap of a window reads, and which way of convolving suits a layer's shape."""

from typing import Literal

import numpy as np

from crosstrain.backends import fourier
from crosstrain.models.nodes import Conv

NOWHERE = 2**31 - 1
"""In an index: the padding."""

_FOURIER_SAVING = 1.05


def sources(node: Conv) -> np.ndarray:
    """For each place of the output and each tap, the place of the input, all by columns."""

    def along(axis: int, pad: int) -> np.ndarray:
        places = np.arange(node.out_shape[axis])[:, None] * node.stride + np.arange(node.size) - pad
        return np.where((places >= 0) & (places < node.in_shape[axis]), places, -1)

    across = along(1, node.pads.left)[:, None, :, None]
    down = along(0, node.pads.top)[None, :, None, :]
    places = np.where((across < 0) | (down < 0), NOWHERE, across * node.in_shape[0] + down)
    return places.reshape(-1, node.size**2)


def method(node: Conv) -> Literal["fourier", "taps", "direct"]:
    """From a count of the work, never from a timing, so that a rerun gives the same bits."""
    if node.groups > 1:
        return "direct"
    # Moving each tap's result about costs as much as 32 more input channels would.
    by_taps = (sources(node) != NOWHERE).mean() * (1 + 32 / node.in_shape[-1])
    if fourier.saving(node) * min(1, by_taps) > _FOURIER_SAVING:
        return "fourier"
    return "taps" if 0 < by_taps < 1 else "direct"


DESCRIPTIONS = {
    "fourier": "convolutions as products in the Fourier domain",
    "taps": "taps on padding skipped in small maps",
}
