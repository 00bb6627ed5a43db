"""Paddle's quick kernels on a CPU, called without its Python layer.

Those are the matrix product, the gathering of rows, and arithmetic on equal shapes. Its broadcasts,
its sums over an axis and several of its gradients take five to ten times as long.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Forward
from crosstrain.graph.rewrites.windows import NOWHERE

_CPU = paddle.CPUPlace()
_LONGEST_SUM = 256
_TINY = {paddle.float32: 2.0**-126, paddle.float64: 2.0**-1022}


def with_gradient(forward: Forward, *xs: Value) -> list[Value]:
    if all(x.stop_gradient for x in xs):
        return forward(*xs)[0]
    return list(_WithGradient.apply(forward, *xs))


class _WithGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, forward: Forward, *xs: Value) -> tuple[Value, ...]:
        context.wanted = [not x.stop_gradient for x in xs]
        ys, context.back = forward(*xs)
        # A result that its own gradient's closure held would never be freed.
        return tuple(y.detach() for y in ys)

    @staticmethod
    def backward(context: Any, *dys: Value) -> tuple[Value, ...]:
        back, context.back = context.back, None
        pairs = zip(back(*dys), context.wanted, strict=True)
        return tuple(dx if is_wanted else None for dx, is_wanted in pairs)


@lru_cache(maxsize=256)
def filled(length: int, value: float, dtype: paddle.dtype) -> Value:
    """Shared, so never to be written to."""
    return _C_ops.full([length], value, dtype, _CPU)


def shaped(x: Value, *shape: int) -> Value:
    return _C_ops.reshape(x, shape)


def with_rows(x: Value, count: int) -> Value:
    """Even a reshape lets go of Python's lock, so none is made in vain."""
    shape = x.shape
    return x if len(shape) == 2 and shape[0] == count else _C_ops.reshape(x, (count, -1))


def rows(x: Value, start: int, count: int) -> Value:
    """A view, which passes no gradient back."""
    return _C_ops.view_slice(x, start, start + count)


def pieces(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    """Slices, since `split` is ten times slower along a short axis. They pass no gradient back."""
    runs = zip(accumulate(lengths, initial=0), lengths, strict=False)
    if axis == 0:
        return [rows(x, start, count) for start, count in runs]
    return [_C_ops.slice(x, [axis], [start], [start + count], [1], []) for start, count in runs]


def product(a: Value, b: Value, turn_a: bool = False, turn_b: bool = False) -> Value:
    return _C_ops.matmul(a, b, turn_a, turn_b)


def channel_sums(x: Value, axis: int) -> Value:
    """A few axes at a time, since one long sum would round badly."""
    shape, stages = x.shape, [1]
    for length in shape[:axis]:
        if stages[-1] * length > _LONGEST_SUM:
            stages.append(1)
        stages[-1] *= length
    for length in stages:
        x = product(filled(length, 1, x.dtype), with_rows(x, length)) if length > 1 else x
    if (after := math.prod(shape[axis + 1 :])) > 1:
        return product(shaped(x, -1, after), filled(after, 1, x.dtype))
    return x if x.ndim == 1 else shaped(x, -1)


def affine(x: Value, scale: Value, shift: Value, axis: int, *, reuse: bool = False) -> Value:
    """Scale and shift each channel. Either vector may be None."""
    shape = x.shape
    scale = filled(shape[axis], 1, x.dtype) if scale is None else scale
    shift = filled(shape[axis], 0, x.dtype) if shift is None else shift
    kernel = _C_ops.affine_channel_ if reuse else _C_ops.affine_channel
    if axis == len(shape) - 1 > 0:
        return kernel(x, scale, shift, "NHWC")
    planes = shaped(x, math.prod(shape[:axis]), shape[axis], -1)
    return shaped(kernel(planes, scale, shift, "NCHW"), *shape)


def where_positive(test: Value, values: Value) -> Value:
    """`relu_grad` does the same, but is not vectorised."""
    return _C_ops.clip_grad(test, values, _TINY[test.dtype], math.inf)


def summed_at(picked: Value, index: Value, count: int) -> Value:
    """Add each row of a matrix to one of `count`, or to none if its index is NOWHERE."""
    # The kernel reads only this one's shape, so its memory is never touched.
    like = _C_ops.empty([count, picked.shape[1]], picked.dtype, _CPU)
    return _C_ops.embedding_grad(index, like, picked, NOWHERE, False)


class Picker:
    """Picks rows out of a matrix, with zeros for NOWHERE, and adds their gradients back."""

    def __init__(self, index: np.ndarray, among: int) -> None:
        self._index = paddle.Tensor(value=index.ravel().astype(np.int32), place=_CPU)
        self._among = among
        self._has_gaps = bool((index == NOWHERE).any())

    def pick(self, x: Value) -> Value:
        x = with_rows(x, self._among)
        if self._has_gaps:
            return _C_ops.embedding(self._index, x, NOWHERE, False)
        return _C_ops.gather(x, self._index, 0)

    def add_back(self, picked: Value) -> Value:
        return summed_at(with_rows(picked, self._index.shape[0]), self._index, self._among)
