"""Write loops and branches out during a trace, where the data does not decide their course."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import keras
import tensorflow as tf
from keras.src import backend as kernels
from keras.src import ops
from keras.src.utils import tf_utils

from crosstrain.backends.api import Value
from crosstrain.graph.symbols import Unsupported
from crosstrain.importers.keras.constants import Folder
from crosstrain.importers.keras.patching import in_passes
from crosstrain.importers.tracer import DATA_DEPENDENT

_MOST_STEPS = 1000


@contextmanager
def unrolled() -> Iterator[None]:
    fold = Folder()
    with (
        in_passes(tf, "while_loop", partial(_loop, fold)),
        in_passes(tf, "cond", partial(_branch, fold)),
        in_passes(tf.__internal__.smart_cond, "smart_cond", partial(_branch, fold)),
        in_passes(tf, "TensorArray", lambda _, dtype, *__, **___: _Array(fold, dtype)),
        # Keras's argmax reads a float's bits, to tell -0 from 0.
        in_passes(kernels.ops.numpy, "signbit", lambda _, x: (x < 0) | (1 / x < 0)),
        in_passes(keras.layers.SpectralNormalization, "call", _spectral_norm),
        in_passes(tf_utils, "tf_encode_categorical_inputs", _declining),
        in_passes(keras.layers.RandomCrop, "_random_crop", _crop),
    ):
        yield


def _known(fold: Folder, x: Value) -> int:
    if (value := fold(x)) is None:
        raise Unsupported(DATA_DEPENDENT)
    return int(value.item())


def _loop(
    fold: Folder, _: Any, cond: Any, body: Any, loop_vars: Any, *__: Any, **named: Any
) -> Any:
    limit = named.get("maximum_iterations")
    limit = None if limit is None else _known(fold, limit)
    for step in range(_MOST_STEPS + 1):
        state = [tf.convert_to_tensor(x) if isinstance(x, int | float) else x for x in loop_vars]
        if step == limit or not _known(fold, cond(*state)):
            return loop_vars
        made = body(*state)
        loop_vars = made if isinstance(made, list | tuple) else [made]
    raise Unsupported(f"a loop of more than {_MOST_STEPS:,} steps, or one over the batch")


def _branch(
    fold: Folder, real: Any, pred: Any, true_fn: Any = None, false_fn: Any = None, name: Any = None
) -> Any:
    return true_fn() if _known(fold, pred) else false_fn()


class _Array:
    """A TensorArray whose places are known, and so is a list."""

    def __init__(self, fold: Folder, dtype: Any) -> None:
        self._fold, self.dtype, self._rows = fold, dtype, dict[int, Value]()

    def read(self, index: Value) -> Value:
        return self._rows[_known(self._fold, index)]

    def write(self, index: Value, value: Value) -> Self:
        self._rows[_known(self._fold, index)] = tf.convert_to_tensor(value, self.dtype)
        return self

    def unstack(self, value: Value) -> Self:
        self._rows = dict(enumerate(tf.unstack(value)))
        return self

    def stack(self) -> Value:
        return tf.stack([self._rows[index] for index in range(len(self._rows))])


def _spectral_norm(real: Any, *given: Any, **named: Any) -> Value:
    """Keras branches round a kernel of zeros. No gradient passes, so both ways can be taken."""

    def both(_: Any, is_zero: Value, kept: Any, normalised: Any) -> list[Value]:
        return [tf.where(is_zero, *pair) for pair in zip(kept(), normalised(), strict=True)]

    with in_passes(ops, "cond", both):
        return real(*given, **named)


def _crop(real: Any, layer: Any, images: Value, starts: Any, *given: Any, **named: Any) -> Value:
    """A trace cannot tell the size of a slice that starts at a drawn place."""
    if not tf.is_tensor(starts[0]):
        return real(layer, images, starts, *given, **named)
    images = tf.gather(images, starts[0] + tf.range(layer.height), axis=layer.height_axis)
    return tf.gather(images, starts[1] + tf.range(layer.width), axis=layer.width_axis)


def _declining(*_: Any, **__: Any) -> None:
    """Have Keras count with `one_hot`, since a trace cannot tell the size of a `bincount`."""
    raise ValueError
