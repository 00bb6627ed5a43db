"""Let code that was written for float32 run beside a model in float64."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from keras.src import backend
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses import losses
from tensorflow.python.framework import override_binary_operator
from tensorflow.python.ops import image_ops_impl

_MAKERS = ("cast", "constant", "convert_to_tensor", "one_hot", "ones", "zeros", "eye", "ones_like")


def patched(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Send calls of the function to `wrapper`, with the real one as their first argument."""
    real = getattr(owner, name)
    stand_in: Any = wraps(real)(lambda *given, **named: wrapper(real, *given, **named))
    # Keras reads the names of a layer's arguments.
    stand_in.__signature__ = inspect.signature(real)
    return patch.object(owner, name, stand_in)


def in_passes(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Patch a function, except while Keras calls a layer only to build it or to find its shapes."""

    def call(real: Any, *given: Any, **named: Any) -> Any:
        return real(*given, **named) if in_symbolic_scope() else wrapper(real, *given, **named)

    return patched(owner, name, call)


def bound(function: Any, given: Any, named: Any) -> inspect.BoundArguments:
    arguments = inspect.signature(function).bind(*given, **named)
    arguments.apply_defaults()
    return arguments


def promoting(applies: bool) -> AbstractContextManager[object]:
    """Let Python's operators take a float32 with a float64, which TensorFlow refuses."""

    def promote(real: Any, *xs: Any, **named: Any) -> Any:
        is_mixed = {tf.float32, tf.float64} <= {x.dtype for x in xs if tf.is_tensor(x)}
        return real(*(tf.cast(x, tf.float64) if is_mixed else x for x in xs), **named)

    operators = override_binary_operator
    return patched(operators, "maybe_promote_tensors", promote) if applies else nullcontext()


@contextmanager
def widening(applies: bool) -> Iterator[None]:
    """Make in float64 whatever a loss makes in float32."""

    def wide(real: Any, *given: Any, **named: Any) -> Any:
        def widened(x: Any) -> Any:
            return tf.float64 if isinstance(x, str | tf.DType) and x == "float32" else x

        made = real(*map(widened, given), **{name: widened(x) for name, x in named.items()})
        return cast(made, tf.float64) if made.dtype == tf.float32 else made

    def in_top_k(real: Any, targets: Any, predictions: Any, k: Any) -> Any:
        return real(targets, cast(predictions, tf.float32), k)

    def as_signs(_: Any, labels: Any) -> Any:
        """Keras's hinge losses branch here, which a trace cannot follow."""
        return tf.where(tf.reduce_all((labels == 0) | (labels == 1)), 2 * labels - 1, labels)

    cast = tf.cast
    with ExitStack() as stack:
        if applies:
            for name in _MAKERS:
                stack.enter_context(patched(tf, name, wide))
            # SSIM and PSNR narrow their images with this.
            stack.enter_context(patched(image_ops_impl, "convert_image_dtype", wide))
            stack.enter_context(patched(tf.math, "in_top_k", in_top_k))
            # Keras's argmax reads a float32's bits, to tell -0 from 0.
            stack.enter_context(patched(backend.ops.numpy, "signbit", lambda _, x: x < 0))
        if applies and not tf.executing_eagerly():
            stack.enter_context(patched(losses, "convert_binary_labels_to_hinge", as_signs))
        yield
