"""TensorFlow's own profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf


@contextmanager
def trace(folder: Path) -> Iterator[None]:
    with tf.profiler.experimental.Profile(str(folder)):
        yield
