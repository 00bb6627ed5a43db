"""Recognise the constants that a model worked out from the batch's size, such as 1/N or eye(N).

A trace has one size, a large prime, and these turn back into values that follow any size. A wrong
guess cannot pass, since an import is proven at the real sizes.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from crosstrain.graph.symbols import Symbol, Writer

# Some frameworks keep a factor as a float32.
_ROUNDING = 1.2e-7
_LARGEST, _MOST_VIEWS = 2**40, 4


def number(t: "Writer", value: float) -> "Symbol | None":
    """Return None for a number that does not follow the batch's size."""
    batch, size = t.batch, abs(value)
    if not 1 / _LARGEST < size < _LARGEST or _is_short(size):
        return None
    for is_inverse in (False, True):
        x, made = 1 / size if is_inverse else size, None
        if count := _multiple(x, batch * batch):
            made = t.batch_size * t.batch_size * count
        elif count := _multiple(x, batch * (batch - 1)):
            made = t.batch_size * (t.batch_size - 1.0) * count
        elif count := _multiple(x, batch):
            made = t.batch_size * count
        for less in () if made else (1.0, 2.0):
            if 0 < (count := _multiple(x + less, batch)) <= _MOST_VIEWS:
                made = t.batch_size * count - less
        if made:
            return np.sign(value) / made if is_inverse else made * np.sign(value)
    if _is_short(size * batch):
        return float(f"{value * batch:.3g}") / t.batch_size
    return t.batch_size * float(f"{value / batch:.3g}") if _is_short(size / batch) else None


def array(t: "Writer", values: np.ndarray) -> "Symbol | None":
    """Rebuild an array that is made of ranges, diagonals and triangles over the batch."""
    axes = [axis for axis, length in enumerate(values.shape) if length % t.batch == 0]
    for axis in axes:
        if (count := values.shape[axis] // t.batch) > 1:
            blocks = [t.lift(each) for each in np.split(values, count, axis)]
            return t.cast(t.concat(blocks, axis), t.dtype(values))

    def places(axis: int) -> tuple[Any, Any]:
        shape = [t.batch if each == axis else 1 for each in range(values.ndim)]
        return np.arange(t.batch).reshape(shape), t.reshape(t.apply("batch_range", t.input), shape)

    def at(*indices: int) -> np.ndarray:
        picked = values
        for axis, index in zip(axes, indices, strict=True):
            picked = picked.take([index], axis)
        return picked

    if len(axes) == 1:
        (row, rows), step = places(axes[0]), at(1) * 1.0 - at(0)
        if np.allclose(values, row * step + at(0), rtol=_ROUNDING, atol=0):
            return t.cast(rows * step + at(0), t.dtype(values))
    if len(axes) == 2:
        (row, rows), (column, columns) = map(places, axes)
        on, above, below = at(0, 0), at(0, 1), at(1, 0)
        if np.array_equal(
            values, np.where(row == column, on, np.where(row < column, above, below))
        ):
            beside = t.where(rows < columns, above, below)
            return t.cast(
                t.where(t.elementwise("equal", rows, columns), on, beside), t.dtype(values)
            )
    return None


def _is_short(x: float) -> bool:
    """Say whether someone could have typed the number."""
    return abs(float(f"{x:.3g}") - x) <= _ROUNDING * x


def _multiple(x: float, length: int) -> float:
    count = round(x / length)
    return float(count) if abs(count * length - x) <= _ROUNDING * x and count < 2**20 else 0.0
