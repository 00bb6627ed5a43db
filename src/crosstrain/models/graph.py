"""A whole model on a given dataset: its tensors, their counts and its FLOPs."""

import math
from dataclasses import dataclass
from functools import cached_property

from crosstrain.errors import CrosstrainError
from crosstrain.models.names import matching, name_layers
from crosstrain.models.nodes import STATISTICS, Dropout, Node, Residual, Shape, Weighted, walk
from crosstrain.models.shapes import ShapeSolver, describe_shape
from crosstrain.results.records import Manifest
from crosstrain.study.schema import Setup


@dataclass(frozen=True)
class Tensor:
    node: Node
    role: str
    shape: Shape

    @property
    def name(self) -> str:
        return f"{self.node.name}.{self.role}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_parameter(self) -> bool:
        return self.role not in STATISTICS

    @property
    def is_trainable(self) -> bool:
        return self.is_parameter and not self.node.frozen


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]

    @property
    def in_shape(self) -> Shape:
        return self.nodes[0].in_shape

    @property
    def out_shape(self) -> Shape:
        return self.nodes[-1].out_shape

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors = (Tensor(n, *entry) for n in walk(self.nodes) for entry in n.tensors.items())
        return {tensor.name: tensor for tensor in tensors}

    @cached_property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name, tensor in self.tensors.items() if tensor.is_trainable)

    @cached_property
    def penalties(self) -> dict[str, float]:
        """Each weight's `l2`, where it has one."""
        weighted = (node for node in walk(self.nodes) if isinstance(node, Weighted))
        return {f"{node.name}.weight": node.l2 for node in weighted if node.l2}

    @cached_property
    def dropouts(self) -> tuple[Dropout, ...]:
        return tuple(node for node in walk(self.nodes) if isinstance(node, Dropout) and node.rate)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values() if tensor.is_parameter)

    @property
    def trainable_parameters(self) -> int:
        return sum(self.tensors[name].size for name in self.trainable)

    @property
    def forward_flops(self) -> int:
        return sum(node.flops for node in walk(self.nodes))

    @property
    def training_flops(self) -> int:
        return _training_flops(self.nodes, gradient_flows=False)[0]

    def split_frozen_prefix(self) -> tuple["Graph", "Graph"]:
        """The leading layers that neither learn nor draw at random, and the rest."""
        length = 0
        for node in self.nodes[:-1]:
            part = Graph((node,))
            if part.trainable or part.dropouts:
                break
            length += 1
        return Graph(self.nodes[:length]), Graph(self.nodes[length:])


def _training_flops(nodes: tuple[Node, ...], gradient_flows: bool) -> tuple[int, bool]:
    """A layer costs its forward pass again for its weight's gradient, and for its input's."""
    total = 0
    for node in nodes:
        if isinstance(node, Residual):
            branches = [_training_flops(b, gradient_flows) for b in (node.layers, node.shortcut)]
            total += sum(flops for flops, _ in branches)
            gradient_flows = any(flows for _, flows in branches)
        else:
            learns = bool(node.tensors) and not node.frozen
            total += node.flops * (1 + learns + gradient_flows)
            gradient_flows |= learns
    return total, gradient_flows


def build_graph(setup: Setup, manifest: Manifest) -> Graph:
    experiment, classes = setup.experiment, len(manifest.classes)
    shape = manifest.shape
    if experiment.input.size and len(shape) == 3:
        shape = (*experiment.input.size, shape[2])
    frozen = matching(setup.model, experiment.freeze, f"{setup.place}.freeze")
    place = f"models.{experiment.model}"
    graph = Graph(ShapeSolver(classes, frozen, place).solve(name_layers(setup.model), shape))
    if graph.out_shape != (classes,):
        raise CrosstrainError(
            f"{place}: its last layer, {graph.nodes[-1].name}, gives the shape "
            f'{describe_shape(graph.out_shape)}, but the dataset "{experiment.dataset}" has '
            f"{classes} classes; end it with `dense: {{units: classes}}`"
        )
    return graph
