"""A port's tensors, as functions of the source's."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from crosstrain.port.program import Path

Tensors = Mapping[str, np.ndarray]


class Traits(NamedTuple):
    """What a source says of a tensor, beside its values."""

    path: Path
    trainable: bool
    l1: float = 0.0
    l2: float = 0.0
    """A penalty is this times the sum of squares."""


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that is known before the model runs."""

    key: Hashable
    shape: tuple[int, ...]
    sources: tuple[str, ...]
    compute: Callable[[Tensors, bool], np.ndarray]
    """From the source's tensors or, if its second argument is true, from their gradients."""
    order: tuple[int, ...] | None = None
    """The transposition, if it is no more than that of one tensor."""

    @classmethod
    def tensor(cls, name: str, shape: tuple[int, ...]) -> "Stored":
        return cls(name, shape, (name,), lambda tensors, _: tensors[name], (*range(len(shape)),))

    @classmethod
    def constant(cls, array: np.ndarray) -> "Stored":
        key = (array.shape, array.dtype.kind, array.tobytes())
        return cls(key, array.shape, (), lambda _, is_gradient: array * 0 if is_gradient else array)

    @classmethod
    def joined(cls, key: Hashable, parts: Sequence["Stored"], function: Any) -> "Stored":
        """`function` rearranges the parts' values, and computes nothing."""
        shape = function(*(np.broadcast_to(np.int8(0), each.shape) for each in parts)).shape
        return cls(
            (key, *(each.key for each in parts)),
            shape,
            tuple(dict.fromkeys(name for each in parts for name in each.sources)),
            lambda *given: function(*(each.compute(*given) for each in parts)),
        )

    def then(self, key: Hashable, function: Callable[[np.ndarray], np.ndarray]) -> "Stored":
        return self.joined(key, [self], function)

    def transposed(self, *order: int) -> "Stored":
        if list(order) == sorted(order):
            return self
        own = self.then(("transpose", order), lambda x: x.transpose(order))
        whole = self.order and tuple(self.order[axis] for axis in order)
        return Stored(own.key, own.shape, own.sources, own.compute, whole)

    def reshaped(self, *shape: int) -> "Stored":
        return self if shape == self.shape else self.then(shape, lambda x: x.reshape(shape))

    def plus(self, other: "Stored") -> "Stored":
        """Two biases that are only ever added have one gradient."""

        def compute(tensors: Tensors, is_gradient: bool) -> np.ndarray:
            first = (self if self.sources else other).compute(tensors, True)
            return (
                first
                if is_gradient
                else self.compute(tensors, False) + other.compute(tensors, False)
            )

        return Stored((self.key, other.key), self.shape, self.sources + other.sources, compute)


def filled(value: float, *shape: int) -> Stored:
    return Stored.constant(np.full(shape, value, np.float32))


@dataclass(eq=False)
class Layer:
    """The tensors of one of the target's layers. A lone tensor is of the kind `tensor`."""

    kind: str
    weights: dict[str, Stored] = field(default_factory=dict)
    """By their roles, in the layouts that PyTorch has."""
    is_tied: bool = False
    shape: tuple[Any, ...] | None = None
    """A lone tensor's lengths as they are printed, if they have names."""
