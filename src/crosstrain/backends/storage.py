"""The few operations that make a batch from stored examples, on the host or on a device."""

from typing import Any, Protocol

import numpy as np

Array = Any
"""NumPy's or a framework's. Both have `shape`, slices and arithmetic."""


class Storage(Protocol):
    def put(self, values: np.ndarray) -> Array: ...

    def take(self, values: Array, index: Array, axis: int) -> Array:
        """`index` is a vector."""

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array: ...

    def floats(self, values: Array) -> Array:
        """A float32 copy."""


class Host:
    def put(self, values: np.ndarray) -> Array:
        return values

    def take(self, values: Array, index: Array, axis: int) -> Array:
        return values.take(index, axis)

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return values.reshape(shape)

    def floats(self, values: Array) -> Array:
        return values.astype(np.float32)


HOST = Host()
