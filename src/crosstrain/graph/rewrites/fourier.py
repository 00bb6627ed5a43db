"""A convolution as matrix products in the Fourier domain: the constant matrices, and the cost.

The whole map is transformed, columns first. A product of two complex numbers is taken as three
real ones, of their shadows on three axes 120° apart, so each frequency gives three real *planes*.
A plane then needs one product of (examples × inputs) by (inputs × filters), however large the
kernel is. Every matrix is a tight frame, which keeps rounding near that of a direct sum.
"""

import math
from dataclasses import dataclass

import numpy as np

from crosstrain.graph.rewrites.windows import Window

_THIRDS = np.exp(2j * np.pi * np.arange(3) / 3)

# What writing one value and reading it again costs, in multiply-adds of a matrix product.
_MEMORY_COST = 16
_MOST_KERNEL_VALUES = 2**22


@dataclass(frozen=True)
class Transforms:
    """For maps laid out as width × height × anything, and kernels as width × height × anything."""

    across: np.ndarray
    """Width → frequencies × (real, imaginary)."""
    down: np.ndarray
    """For each of those frequencies: (real, imaginary) × height → planes."""
    kernel: np.ndarray
    """Taps → all planes."""
    back_down: np.ndarray
    back_across: np.ndarray
    reach_across: np.ndarray
    """1 where an output column sees an input column."""
    reach_down: np.ndarray


@dataclass(frozen=True)
class _Axis:
    inputs: int
    outputs: int
    size: int
    stride: int
    pad: int
    period: int

    def waves(self, frequencies: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The complex transforms of the input and the kernel, and the inverse for the output."""

        def wave(places: np.ndarray) -> np.ndarray:
            turns = np.outer(np.arange(frequencies), places) % self.period / self.period
            return np.exp(2j * np.pi * turns)

        inverse = wave(np.arange(self.outputs) * self.stride).T / self.period
        return wave(-np.arange(self.inputs)), wave(np.arange(self.size) - self.pad), inverse

    @property
    def reach(self) -> np.ndarray:
        taps = np.arange(self.inputs) - (np.arange(self.outputs) * self.stride - self.pad)[:, None]
        return ((taps >= 0) & (taps < self.size)).astype(float)


def _axes(window: Window) -> tuple[_Axis, _Axis]:
    def along(axis: int) -> _Axis:
        lengths, pad = (window.in_shape[axis], window.out_shape[axis]), window.pads[2 * axis]
        return _Axis(*lengths, window.size, window.stride, pad, window.period(axis))

    return along(1), along(0)


def transforms(window: Window) -> Transforms:
    width, height = _axes(window)
    # A real map's other frequencies mirror these, so those with a mirror image count twice.
    kept = np.arange(width.period // 2 + 1)
    across, kernel_across, back_across = width.waves(len(kept))
    back_across = back_across * np.where(2 * kept % width.period, 2, 1)
    down, kernel_down, back_down = height.waves(height.period)
    down = np.kron(down, _THIRDS[:, None])
    back_down = np.kron(back_down, _THIRDS * 4 / 3)
    return Transforms(
        across=np.stack([across.real, across.imag], 1).reshape(-1, width.inputs),
        down=np.hstack([down.real, -down.imag]),
        kernel=np.kron(kernel_across, np.kron(kernel_down, _THIRDS[:, None])).real,
        back_down=np.vstack([back_down.real, back_down.imag]),
        back_across=np.stack([back_across.real, -back_across.imag], 2).reshape(width.outputs, -1),
        reach_across=width.reach,
        reach_down=height.reach,
    )


def saving(window: Window, examples: int) -> float:
    """How many times cheaper than the direct sum it should be, from the layer's shape alone."""
    inputs, filters, taps = window.in_shape[-1], window.out_shape[-1], window.size**2
    columns, planes = window.period(1) // 2 + 1, window.planes
    if window.groups > 1 or planes * inputs * filters > _MOST_KERNEL_VALUES:
        return 0.0

    def transform(shape: tuple[int, ...]) -> int:
        rows, length, channels = shape
        first = 2 * columns * rows * (length + _MEMORY_COST)
        return channels * (first + planes * (2 * rows + _MEMORY_COST))

    kernel = planes * inputs * filters * (taps + 2 * _MEMORY_COST) / examples
    # Training takes three products, and each transform twice.
    cost = (
        planes * inputs * filters
        + (transform(window.in_shape) + transform(window.out_shape) + kernel) / 1.5
    )
    return math.prod(window.out_shape) * inputs * taps / cost
