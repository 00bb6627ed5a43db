"""Layers with their shapes worked out: what a backend is asked to compute."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from crosstrain.study.layers import Init

Shape = tuple[int, ...]
"""One example's: (height, width, channels), or (features,)."""

STATISTICS = ("running_mean", "running_var")


class Pads(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int


@dataclass(frozen=True, kw_only=True)
class Node:
    kind: ClassVar[str]
    name: str
    in_shape: Shape
    out_shape: Shape
    frozen: bool = False

    @property
    def tensors(self) -> dict[str, Shape]:
        """By role, in the layout that files use."""
        return {}

    @property
    def flops(self) -> int:
        """Of one example's forward pass. Only convolutions and matrix products count."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Weighted(Node):
    bias: bool
    l2: float
    init: Init

    @property
    def weight_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def tensors(self) -> dict[str, Shape]:
        return {"weight": self.weight_shape} | ({"bias": self.out_shape[-1:]} if self.bias else {})

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.weight_shape) * math.prod(self.out_shape[:-1])


@dataclass(frozen=True, kw_only=True)
class Windowed(Node):
    size: int
    stride: int
    pads: Pads
    same: bool
    """The pads are those of `padding: same`, for frameworks that have a quicker way to do it."""


@dataclass(frozen=True, kw_only=True)
class Conv(Weighted, Windowed):
    kind = "conv"
    groups: int

    @property
    def weight_shape(self) -> Shape:
        return (self.out_shape[-1], self.in_shape[-1] // self.groups, self.size, self.size)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_shape[-1] > 1


@dataclass(frozen=True, kw_only=True)
class Dense(Weighted):
    kind = "dense"

    @property
    def weight_shape(self) -> Shape:
        return (*self.out_shape, *self.in_shape)


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Node):
    kind = "batch_norm"
    momentum: float
    epsilon: float

    @property
    def tensors(self) -> dict[str, Shape]:
        return dict.fromkeys(("weight", "bias", *STATISTICS), self.out_shape[-1:])


@dataclass(frozen=True, kw_only=True)
class Dropout(Node):
    kind = "dropout"
    rate: float


@dataclass(frozen=True, kw_only=True)
class Residual(Node):
    kind = "residual"
    layers: tuple[Node, ...]
    shortcut: tuple[Node, ...]


class MaxPool(Windowed):
    kind = "max_pool"


class AvgPool(Windowed):
    kind = "avg_pool"


class Relu(Node):
    kind = "relu"


class Relu6(Node):
    kind = "relu6"


class GlobalAvgPool(Node):
    kind = "global_avg_pool"


class Flatten(Node):
    kind = "flatten"


class Bias(Node):
    """The bias of the convolution of the same name, after a rewrite has moved it."""

    kind = "bias"


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """In the order of computation, so a residual block follows its branches."""
    for node in nodes:
        if isinstance(node, Residual):
            yield from walk(node.layers + node.shortcut)
        yield node
