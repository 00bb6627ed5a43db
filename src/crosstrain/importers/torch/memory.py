"""PyTorch's views and writes in place, in a graph whose values never change.

A write to a view makes a new value of the tensor that it views. That tensor's other views are
taken again when they are next read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from crosstrain.graph import indexing
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.torch.ops import swap
from crosstrain.importers.tracer import Tracer


@dataclass
class Cell:
    """A tensor, or a list of views."""

    value: Any
    version: int = 0

    @property
    def root(self) -> "Cell":
        return self

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        self.value, self.version = value, self.version + 1


class View(Cell):
    def __init__(
        self, value: Any, base: Cell, take: Callable[[Any], Any], put: Callable[[Any, Any], Any]
    ) -> None:
        """`take` makes the view from its base, and `put` a new base from the old and the view."""
        super().__init__(value, base.root.version)
        self._base, self._take, self._put = base, take, put

    @property
    def root(self) -> Cell:
        return self._base.root

    def read(self) -> Any:
        if self.version != self.root.version:
            self.value, self.version = self._take(self._base.read()), self.root.version
        return self.value

    def write(self, value: Any) -> None:
        self._base.write(self._put(self._base.read(), value))


def shares_memory(a: Any, b: Any) -> bool:
    a = a[0] if isinstance(a, list | tuple) and a else a
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def unseen(t: Tracer, old: Any, new: Any) -> Any:
    """Replace a tensor's values unseen by autograd, so that its gradient goes on as before."""
    new = t.apply("stop_gradient", new)
    if not isinstance(old, Symbol) or t.dtype(old) != "float":
        return new
    finite = t.where(t.apply("abs", old) < math.inf, old, 0.0)
    return new + (finite - t.apply("stop_gradient", finite))


def put_back(t: Tracer, view: str, base: Any, new: Any, *options: Any) -> Any:
    """Give the base after a write to its view. `options` are the view's further arguments."""
    if view not in _INVERSES:
        raise Unsupported(f"it writes in place through `{view}`")
    return t.cast(_INVERSES[view](t, base, new, *options), t.dtype(base))


def into_slice(t: Tracer, x: Any, new: Any, axis: int, *bounds: Any) -> Any:
    picked = range(x.shape[axis])[slice(*bounds)]
    if len(picked) in (0, x.shape[axis]):
        return new if picked else x
    if picked.step > 1 or t.follows_batch(x, axis):
        return indexing.write(t, x, {axis % x.ndim: np.array(picked)}, t.move(new, axis, 0))
    before, after = (
        t.slice(t.lift(x), axis, e) for e in (slice(picked[0]), slice(picked.stop, None))
    )
    return t.concat([before, new, after], axis)


def into_row(t: Tracer, x: Any, new: Any, axis: int, index: int) -> Any:
    index %= x.shape[axis]
    return into_slice(t, x, t.unsqueeze(new, axis), axis, index, index + 1)


def _swapped_back(t: Tracer, _: Any, new: Any, a: int = 0, b: int = -1) -> Symbol:
    return swap(t, new, a, b)


def _into_diagonal(t: Tracer, x: Any, new: Any, offset: int, first: int, second: int) -> Symbol:
    places = np.arange(new.shape[-1])
    indices = {first % x.ndim: places + max(-offset, 0), second % x.ndim: places + max(offset, 0)}
    return indexing.write(t, x, indices, t.move(new, -1, 0))


def _reshaped(t: Tracer, x: Any, new: Any, *_: Any) -> Symbol:
    if math.prod(x.shape) != math.prod(new.shape):
        raise Unsupported("it writes in place to an expanded tensor")
    return t.reshape(new, x.shape)


_RESHAPING = """
    view view_as unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze alias contiguous
    to type_as expand expand_as dropout feature_dropout alpha_dropout positive ravel
"""
_SPLITTING = "chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split"
_INVERSES: dict[str, Handler] = {
    **dict.fromkeys(_RESHAPING.split(), _reshaped),
    **dict.fromkeys(_SPLITTING.split(), lambda t, _, parts, __, axis: t.concat(parts, axis)),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims", "t"), _swapped_back),
    "unbind": lambda t, _, parts, axis: t.stack(parts, axis),
    "permute": lambda t, x, new, order: t.transpose(new, np.argsort(np.mod(order, x.ndim))),
    "numpy_T": lambda t, x, new: t.transpose(new, range(x.ndim)[::-1]),
    "slice": into_slice,
    "narrow": lambda t, x, new, axis, start, n: into_slice(
        t, x, new, axis, start, start + n or None
    ),
    "select": into_row,
    "diagonal": _into_diagonal,
    "detach": unseen,
}
