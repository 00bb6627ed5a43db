"""TensorFlow's own profiler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tensorflow as tf


@contextmanager
def trace(folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call as each further step begins."""
    with tf.profiler.experimental.Profile(str(folder)), ExitStack() as marker:

        def begin(step: int) -> None:
            marker.close()
            # The viewer's step times and overview come from these marks.
            marker.enter_context(tf.profiler.experimental.Trace("train", step_num=step, _r=1))

        begin(first_step)
        yield begin
