"""A convolution in the Fourier domain as one operation, which saves the threads many small calls.

It takes the steps of `products.by_fourier`, and its gradient takes them backwards.
"""

from functools import lru_cache

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward
from crosstrain.backends.paddle.quick import filled, product, shaped
from crosstrain.graph.rewrites import fourier
from crosstrain.graph.rewrites.windows import Window


def _both_ways(matrix: np.ndarray, dtype: paddle.dtype) -> tuple[Value, Value]:
    """Give the transposes of a matrix and of its transpose, since MKL is quicker with those."""
    return paddle.to_tensor(matrix.T.copy(), dtype), paddle.to_tensor(matrix.copy(), dtype)


class _Transform:
    """A matrix along the first axis, and then one along the second for each of its frequencies."""

    def __init__(self, across: np.ndarray, down: np.ndarray, dtype: paddle.dtype) -> None:
        self._across, self._across_back = _both_ways(across, dtype)
        self._down, self._down_back = _both_ways(down, dtype)
        (lines, self._width), (self._planes, self._height) = across.shape, down.shape
        self._lines, self._columns = lines, lines // 2

    def to_planes(self, x: Value, examples: int) -> Value:
        x = product(self._across, shaped(x, self._width, -1), turn_a=True)
        x = product(self._down, shaped(x, self._columns, self._height, -1), turn_a=True)
        return shaped(x, self._columns * self._planes, examples, -1)

    def from_planes(self, x: Value) -> Value:
        """This is the transpose of `to_planes`."""
        x = product(self._down_back, shaped(x, self._columns, self._planes, -1), turn_a=True)
        return product(self._across_back, shaped(x, self._lines, -1), turn_a=True)


class Convolution:
    def __init__(self, window: Window, dtype: paddle.dtype) -> None:
        matrices, (height, width, filters) = fourier.transforms(window), window.out_shape
        self._inputs = _Transform(matrices.across, matrices.down, dtype)
        self._outputs = _Transform(matrices.back_across.T, matrices.back_down.T, dtype)
        self._kernel, self._kernel_back = _both_ways(matrices.kernel, dtype)
        self._reaches = matrices.reach_across, matrices.reach_down
        self._all_see_the_map = all(each.any(1).all() for each in self._reaches)
        self._area, self._filters = (width, height), filters

    def planes_of(self, kernel: Value) -> Value:
        taps = shaped(kernel, self._kernel.shape[0], -1)
        return shaped(product(self._kernel, taps, turn_a=True), -1, *kernel.shape[2:])

    def __call__(self, planes: Value, x: Value, kernel: Value) -> tuple[list[Value], Backward]:
        passes_back, learns, shape = not x.stop_gradient, not kernel.stop_gradient, x.shape
        seen = self._inputs.to_planes(x, examples := shape[2])
        y = self._outputs.from_planes(product(seen, planes))

        def backward(dy: Value) -> list[Value]:
            dy, dx, dw = self._outputs.to_planes(dy, examples), None, None
            if passes_back:
                dx = shaped(self._inputs.from_planes(product(dy, planes, turn_b=True)), *shape)
            if learns:
                dw = shaped(product(seen, dy, turn_a=True), dy.shape[0], -1)
                dw = shaped(product(self._kernel_back, dw, turn_a=True), *kernel.shape)
            return [dx, dw]

        return [self._with_zeros(shaped(y, *self._area, examples, self._filters), x)], backward

    def _with_zeros(self, y: Value, x: Value) -> Value:
        """A window of zeros must give exactly zero, or rounding would open a ReLU after it."""
        ones = filled(x.shape[3], 1, x.dtype)
        # Nearly always each place's sum already shows that it holds more than zeros.
        if self._all_see_the_map and product(x, ones).numpy().all():
            return y
        sizes = product(_C_ops.abs(x), ones).numpy()
        seen = np.einsum("ah,bw,hwn->abn", *self._reaches, sizes != 0, optimize=True)
        return y if seen.all() else y * paddle.to_tensor(seen[..., None] > 0).astype(y.dtype)


convolution = lru_cache(maxsize=512)(Convolution)
