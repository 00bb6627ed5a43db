"""Training examples that stay on a GPU, so that a step sends only their numbers there."""

import numpy as np

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.base import Backend
from crosstrain.data.prepared import Examples
from crosstrain.graph.graph import INPUTS
from crosstrain.study.augmentation import Augment
from crosstrain.training.augmenting import Augmentation, Rows
from crosstrain.training.transforms import Preprocessing, Storage

# A quarter of a small GPU, which leaves the model its room.
MOST_BYTES = 2**31


def should_reside(examples: Examples, spec: NetworkSpec, options: Augment | None = None) -> bool:
    """A batch of tokens is hardly larger than its examples' numbers. The host resizes crops."""
    wanted = (
        spec.device == "gpu"
        and spec.preset == "tuned"
        and spec.graph.inputs[INPUTS].dtype == "float"
        and not (options and options.resized_crop)
    )
    return wanted and np.asarray(examples.inputs).nbytes < MOST_BYTES


class DeviceDataset:
    description = "training examples kept on the device"

    def __init__(
        self, backend: Backend, examples: Examples, preprocessing: Preprocessing | None
    ) -> None:
        self._storage = Storage(backend.put, backend.ops.take, backend.ops.reshape)
        self._preprocessing = preprocessing
        images = np.asarray(examples.inputs)
        self._gather, self._are_pixels = backend.keep_rows(images), images.dtype == np.uint8

    def inputs(self, chosen: np.ndarray, rows: Rows, augmentation: Augmentation) -> Value:
        """Make `rows` of a batch of the `chosen` examples, with the values the host would give."""
        storage = self._storage
        values = self._gather(storage.put(chosen[rows].astype(np.int64)))
        if augmentation.options.moves_pixels:
            down, across = augmentation.lines_read(tuple(values.shape)[1:3])
            values = self._move(values, down[rows], across[rows])
        if self._preprocessing:
            values = self._preprocessing.on(storage, values, self._are_pixels)
        return values

    def _move(self, images: Value, down: np.ndarray, across: np.ndarray) -> Value:
        storage, shape = self._storage, tuple(images.shape)
        count, height, width, channels = shape
        starts = (np.arange(count)[:, None] * height + down.clip(0, height - 1)) * width
        index = storage.put(starts[:, :, None]) + storage.put(across.clip(0, width - 1)[:, None])
        pixels = storage.reshape(images, (-1, channels))
        images = storage.reshape(storage.take(pixels, storage.reshape(index, (-1,)), 0), shape)
        for lines, length in ((down[:, :, None, None], height), (across[:, None, :, None], width)):
            if not (inside := (lines >= 0) & (lines < length)).all():
                images = images * storage.put(inside.astype(np.float32))
        return images
