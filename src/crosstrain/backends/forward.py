"""Walk a model's layers. Each backend supplies the arithmetic, as one method for each kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from crosstrain.models import nodes
from crosstrain.models.nodes import Node

Value = Any
"""A framework's tensor."""


@dataclass(frozen=True)
class Pass:
    """One forward pass over one share of a batch."""

    training: bool = False
    masks: dict[str, Value] = field(default_factory=dict)
    total: Value = None
    present: Value = None
    outputs: dict[str, Value] | None = None
    """Collects each layer's output, when parity asks."""

    def record(self, node: Node, output: Value) -> None:
        if self.outputs is not None and not isinstance(node, nodes.Bias):
            self.outputs[node.name] = output


class Forward(ABC):
    def forward(self, layers: tuple[Node, ...], x: Value, now: Pass) -> Value:
        for node in layers:
            x = getattr(self, node.kind)(node, x, now)
            now.record(node, x)
        return x

    def residual(self, node: nodes.Residual, x: Value, now: Pass) -> Value:
        return self.forward(node.layers, x, now) + self.forward(node.shortcut, x, now)

    @abstractmethod
    def conv(self, node: nodes.Conv, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def dense(self, node: nodes.Dense, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def max_pool(self, node: nodes.MaxPool, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def avg_pool(self, node: nodes.AvgPool, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def batch_norm(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def dropout(self, node: nodes.Dropout, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def relu(self, node: nodes.Relu, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def relu6(self, node: nodes.Relu6, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def global_avg_pool(self, node: nodes.GlobalAvgPool, x: Value, now: Pass) -> Value: ...

    @abstractmethod
    def flatten(self, node: nodes.Flatten, x: Value, now: Pass) -> Value: ...
