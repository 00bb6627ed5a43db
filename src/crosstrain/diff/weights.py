"""A model's tensors, numbered element by element, and the values that they are tried with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from crosstrain.diff.tracing.tape import Operand, Settings, Shape

_FAINT = 1e-3


@dataclass(frozen=True)
class Weight:
    shape: Shape
    module: str
    trainable: bool
    settings: Settings = field(default_factory=dict)
    """What a training loop reads from it, such as a penalty."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Numbering:
    """Gives each element of each tensor one number, so that any rearrangement is an index."""

    weights: dict[str, Weight]
    derived: dict[str, np.ndarray] = field(default_factory=dict)
    """The numbers in each slice or transposition of a tensor that the model has used."""

    @cached_property
    def starts(self) -> dict[str, int]:
        ends = np.cumsum([0, *(each.size for each in self.weights.values())]).tolist()
        return dict(zip(self.weights, ends, strict=False))

    @cached_property
    def size(self) -> int:
        return sum(each.size for each in self.weights.values())

    @cached_property
    def dtype(self) -> type[np.signedinteger]:
        return np.int32 if self.size < 2**31 else np.int64

    def index(self, layout: str) -> np.ndarray:
        if layout in self.derived:
            return self.derived[layout]
        start, weight = self.starts[layout], self.weights[layout]
        return np.arange(start, start + weight.size, dtype=self.dtype).reshape(weight.shape)

    def names(self, index: np.ndarray) -> list[str]:
        """List the tensors that these elements are of. Negative numbers stand for none."""
        if not (index := index[index >= 0]).size:
            return []
        starts, names = list(self.starts.values()), list(self.starts)
        ends = np.searchsorted(starts, [index.min(), index.max()], "right")
        found = (
            ends[:1] if ends[0] == ends[1] else np.unique(np.searchsorted(starts, index, "right"))
        )
        return [names[number - 1] for number in found]

    def stored_in(self, operand: Operand) -> list[str]:
        """List the tensors whose elements an operand holds, and not those that only scale it."""
        layout = str(operand.layout)
        return self.names(self.derived[layout]) if layout in self.derived else [layout]

    def gather(self, tensors: Mapping[str, np.ndarray], index: np.ndarray) -> np.ndarray:
        """Look elements up. One with a negative number, or of an absent tensor, is zero."""
        found = np.zeros(index.shape)
        for name in filter(tensors.__contains__, self.names(index)):
            own, values = index - self.starts[name], tensors[name].ravel()
            if (inside := (own >= 0) & (own < values.size)).all():
                return values[own]
            found[inside] = values[own[inside]]
        return found


def perturbed(value: np.ndarray, weight: Weight, generator: np.random.Generator) -> np.ndarray:
    """Move a tensor off its start, since zeros and ones would hide what is done with them."""
    is_blank = value.ndim == 1 and value.size > 1 and (value == value.flat[0]).all()
    if not (value.size and (weight.trainable or is_blank)):
        return value
    noise, size = (
        generator.standard_normal(value.shape, np.float32),
        np.sqrt(np.mean(np.square(value))),
    )
    is_vector = value.squeeze().ndim < 2
    if size < _FAINT and value.any() and is_vector:
        # A layer scale of 1e-6 would hide its whole branch.
        value = value * np.float32(0.1 / size)
    if (value > 0).all():
        return np.asarray(value * np.exp(0.2 * noise))
    spread = 0.1 if is_vector else 0.1 * size if size > _FAINT else max(value.shape) ** -0.5
    return np.asarray(value + np.float32(spread) * noise)
