"""Run JAX code in the 32 bits that it was written for, or wholly in float64."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes

# JAX keys its caches by such a context, so a widened trace is never taken for a plain one.
_is_wide = jax.make_user_context(False)
is_recording = jax.make_user_context(False)
_checked, _finfo = dtypes.check_and_canonicalize_user_dtype, jnp.finfo


@contextmanager
def as_written() -> Iterator[None]:
    """The backend turns 64 bits on for its process, which would change what a model draws."""
    with jax.enable_x64(False), _is_wide(False):
        yield


@contextmanager
def in_float64() -> Iterator[None]:
    """Whatever asks for float32 gets float64, but keeps a float32's epsilon and range."""
    with (
        jax.enable_x64(True),
        _is_wide(True),
        patch.object(dtypes, "check_and_canonicalize_user_dtype", _widened),
        patch.object(jnp, "finfo", lambda x: _finfo("float32" if _finfo(x).bits == 64 else x)),
    ):
        yield


def in_floats(dtype: str) -> AbstractContextManager[None]:
    return in_float64() if dtype == "float64" else as_written()


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _widened(*given: Any, **named: Any) -> Any:
    dtype = _checked(*given, **named)
    if _is_wide.value and is_recording.value and dtype == np.int32:
        # Python's integers now have 64 bits, and `lax` does not promote.
        return np.dtype(np.int64)
    return np.dtype(np.float64) if _is_wide.value and dtype == np.float32 else dtype
