"""Paddle's quick kernels, called without its Python layer or its record of gradients."""

import math
from functools import lru_cache

import numpy as np
import paddle
from paddle import _C_ops as ops

from crosstrain.backends.api import Value
from crosstrain.graph.rewrites.windows import NOWHERE

_CPU = paddle.CPUPlace()
_TINY = {paddle.float32: 2.0**-126, paddle.float64: 2.0**-1022}


def tensor(values: np.ndarray, dtype: str | None = None) -> Value:
    return paddle.Tensor(value=np.ascontiguousarray(values, dtype), place=_CPU)


@lru_cache(maxsize=256)
def filled(length: int, value: float, dtype: paddle.dtype) -> Value:
    """Shared, so never to be written to."""
    return ops.full([length], value, dtype, _CPU)


def shaped(x: Value, *shape: int) -> Value:
    return ops.reshape(x, shape)


def rows(x: Value, start: int, count: int) -> Value:
    """A view."""
    return x._slice(start, start + count)


def product(a: Value, b: Value, turn_a: bool = False, turn_b: bool = False) -> Value:
    return ops.matmul(a, b, turn_a, turn_b)


def column_sums(x: Value, examples: int) -> Value:
    """Over places and then over examples, since one long sum would round badly."""
    places, channels = x.shape[0] // examples, x.shape[1]
    if places > 1:
        x = product(filled(places, 1, x.dtype), shaped(x, places, -1))
    return product(filled(examples, 1, x.dtype), shaped(x, examples, channels))


def affine(x: Value, scale: Value = None, shift: Value = None, *, reuse: bool = False) -> Value:
    """Column by column. A broadcast would take five times as long."""
    scale = filled(x.shape[1], 1, x.dtype) if scale is None else scale
    shift = filled(x.shape[1], 0, x.dtype) if shift is None else shift
    return (ops.affine_channel_ if reuse else ops.affine_channel)(x, scale, shift, "NHWC")


def where_positive(test: Value, values: Value) -> Value:
    """`relu_grad` does the same, but is not vectorised."""
    return ops.clip_grad(test, values, _TINY[test.dtype], math.inf)


class Picker:
    """Picks rows out of a matrix, with zeros for NOWHERE, and adds their gradients back."""

    def __init__(self, index: np.ndarray, among: int) -> None:
        self._index = tensor(index.ravel(), "int32")
        self._among = among
        self._has_gaps = bool((index == NOWHERE).any())

    def pick(self, x: Value) -> Value:
        x = shaped(x, self._among, -1)
        if self._has_gaps:
            return ops.embedding(self._index, x, NOWHERE, False)
        return ops.gather(x, self._index, 0)

    def add_back(self, picked: Value) -> Value:
        picked = shaped(picked, self._index.shape[0], -1)
        # The kernel reads only this one's shape, so its memory is never touched.
        like = ops.empty([self._among, picked.shape[1]], picked.dtype, _CPU)
        return ops.embedding_grad(self._index, like, picked, NOWHERE, False)
