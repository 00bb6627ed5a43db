"""Examples kept on Paddle's device."""

import numpy as np
import paddle

from crosstrain.backends.storage import Array


class Storage:
    def __init__(self, on_gpu: bool) -> None:
        # Named, since the input threads do not inherit the main thread's device.
        self._place = paddle.CUDAPlace(0) if on_gpu else paddle.CPUPlace()

    def put(self, values: np.ndarray) -> Array:
        return paddle.to_tensor(values, place=self._place)

    def take(self, values: Array, index: Array, axis: int) -> Array:
        return paddle.gather(values, index, axis)

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return values.reshape(shape)

    def floats(self, values: Array) -> Array:
        return values.astype("float32")
