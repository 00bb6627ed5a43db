"""The graph, its parts, and its stored form."""

import hashlib
import json
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import write_atomically
from crosstrain.graph.operations import (
    BATCH,
    HIGH_LEVEL,
    DType,
    Shape,
    Type,
    flops,
    results_of,
)
from crosstrain.graph.tags import PRECISION, Tag

FORMAT_VERSION = 2
INPUTS, LABELS, OUTPUTS = "inputs", "labels", "outputs"
"""The names of the two fields that every dataset has, and of a model's main output."""
TOKEN_TYPES = "token_type_ids"
"""A further field of a pair of texts, for the models that take it by this keyword."""
OWN_LOSS, PENALTY, METRIC = "loss", "penalty", "metric/"
"""The labels of a graph's *figures*, which are one number for a batch. The last is a prefix."""

Fields = dict[str, np.ndarray]
"""Arrays by name, each with a row for every example."""
PADDING = -1
"""The input token that stands where a text has ended."""
_Floats = tuple[float, ...]
Normalisation = tuple[_Floats, _Floats] | tuple[_Floats, _Floats, tuple[int, ...]]
"""A mean and a deviation, and the channels' order for a model that takes another than RGB."""


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    dtype: DType
    kind: Literal["image", "features", "tokens", "mask", "draws", "target"]
    normalisation: Normalisation | None = None
    """The mean and the deviation that a pretrained import expects."""


@dataclass(frozen=True)
class Init:
    distribution: Literal["constant", "uniform", "normal", "truncated_normal", "imported"]
    scale: float
    """The constant, the uniform's limit, or the normal's deviation before any cut."""


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    kind: Literal["weight", "bias", "scale", "embedding", "statistic"]
    init: Init
    layer: str
    trainable: bool
    l2: float = 0.0
    order: tuple[int, ...] | None = None
    """The transposition from its layout in files, where a rewrite has chosen another."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Scope(NamedTuple):
    """Where a node comes from in the user's model."""

    modules: tuple[tuple[str, str], ...] = ()
    """The path and the class of each module round it, the outermost first."""
    line: str | None = None
    """A source line such as `model.py:12`, or a typed layer's place in the study."""


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    layer: str
    tags: tuple[Tag, ...] = ()
    scope: Scope = field(default_factory=Scope)

    def results(self, types: dict[str, Type]) -> dict[str, Type]:
        found = results_of(self.op, (types[name] for name in self.inputs), self.attributes)
        return dict(zip(self.outputs, found if isinstance(found, list) else [found], strict=True))


@dataclass(frozen=True, eq=False)
class Graph:
    """One training pass. Values are named, and the nodes are in the order of computation."""

    inputs: dict[str, Input]
    parameters: dict[str, Parameter]
    nodes: tuple[Node, ...]
    outputs: dict[str, str]
    updates: dict[str, str] = field(default_factory=dict)
    """For each tensor that the pass itself changes, such as a running mean, its new value."""
    imports: dict[str, Shape] = field(default_factory=dict)
    """The shape of one example that each imported layer's model takes."""

    @cached_property
    def types(self) -> dict[str, Type]:
        types = {name: Type(each.shape, each.dtype) for name, each in self.inputs.items()}
        types |= {name: Type(each.shape) for name, each in self.parameters.items()}
        for node in self.nodes:
            types |= node.results(types)
        return types

    @property
    def fields(self) -> list[str]:
        """The inputs that come from the examples, and are not drawn at random."""
        return [name for name, each in self.inputs.items() if each.kind not in ("mask", "draws")]

    @property
    def figures(self) -> dict[str, str]:
        """The user's own loss and metrics, and the regularisers that are more than an L2 term."""
        return {label: value for label, value in self.outputs.items() if is_figure(label)}

    @property
    def predictions(self) -> dict[str, str]:
        """The outputs that have a row for each example."""
        return {label: value for label, value in self.outputs.items() if not is_figure(label)}

    @property
    def predicts(self) -> bool:
        """False for a model that returns nothing but its loss."""
        return not any("stand_in" in node.tags for node in self.nodes)

    @property
    def last_layer(self) -> str:
        """The layer that gives the model's main output."""
        return self.producers[self.outputs[OUTPUTS]].layer if self.figures else self.nodes[-1].layer

    @property
    def in_shape(self) -> Shape:
        """The shape of one example, without the batch axis, as is `out_shape`."""
        return self.inputs[INPUTS].shape[1:]

    @property
    def normalisation(self) -> Normalisation | None:
        return self.inputs[INPUTS].normalisation

    @property
    def out_shape(self) -> Shape:
        return self.types[self.outputs[OUTPUTS]].shape[1:]

    @cached_property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.parameters.items() if each.trainable)

    @cached_property
    def penalties(self) -> dict[str, float]:
        return {name: each.l2 for name, each in self.parameters.items() if each.l2}

    @cached_property
    def layer_outputs(self) -> dict[str, str]:
        """Each layer's value where its nodes first end, since a rewrite may put some off."""
        found: dict[str, str] = {}
        model = self.computing(self.predictions) if self.figures else self
        for layer, nodes in groupby(model.in_mode(training=True).nodes, lambda node: node.layer):
            shape, dtype = self.types[value := list(nodes)[-1].outputs[0]]
            if shape[:1] == (BATCH,) and dtype == "float":
                found.setdefault(layer, value)
        return found

    def in_mode(self, *, training: bool) -> "Graph":
        """Where an import's code differs by mode, `by_mode` joins its two forms. Keep one."""
        if not any(self.of_op("by_mode")):
            return self
        at = 0 if training else 1
        nodes = (
            replace(node, op="identity", inputs=(node.inputs[at],))
            if node.op == "by_mode"
            else node
            for node in self.nodes
        )
        updates = self.updates if training else {}
        return replace(self, nodes=tuple(nodes), updates=updates).computing(self.outputs)

    @property
    def parameter_count(self) -> int:
        return sum(each.size for each in self.parameters.values() if each.kind != "statistic")

    @property
    def trainable_count(self) -> int:
        return sum(self.parameters[name].size for name in self.trainable)

    @cached_property
    def classes(self) -> dict[str, str]:
        """The class of each module that has a node, by its path."""
        return {path: kind for node in self.nodes for path, kind in node.scope.modules}

    def of_op(self, *ops: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.op in ops)

    @cached_property
    def producers(self) -> dict[str, Node]:
        """Each node, by its first output."""
        return {node.outputs[0]: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes that read each value, once for each use."""
        found: dict[str, list[Node]] = {value: [] for value in self.types}
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def with_frozen(self, names: Container[str]) -> "Graph":
        held = {n: replace(p, trainable=False) for n, p in self.parameters.items() if n in names}
        return replace(self, parameters=self.parameters | held)

    def flops_of(self, node: Node, learning: Container[str] = ()) -> int:
        """A product costs its forward pass again for each factor that is among `learning`."""
        inputs = [self.types[name] for name in node.inputs]
        if node.op == "scan":
            body, steps = node.attributes["body"], inputs[node.attributes["counts"][0]].shape[0]
            inner = body.reached_from(body.inputs if node.outputs[0] in learning else ())
            return abs(steps) * sum(body.flops_of(each, inner) for each in body.nodes)
        # The other default forms have products that the model lacks, as to resize.
        if (own := HIGH_LEVEL.get(node.op)) and own.is_product and not own.flops:
            form = own.default_form(*inputs, **node.attributes)
            inner = form.reached_from(str(n) for n, x in enumerate(node.inputs) if x in learning)
            return sum(form.flops_of(each, inner) for each in form.nodes)
        passes = 1 + sum(x in learning for x in set(node.inputs[:2]))
        return passes * flops(node.op, inputs, self.types[node.outputs[0]], node.attributes)

    @property
    def training_flops(self) -> int:
        learning = self.reached_from(self.trainable)
        return sum(self.flops_of(node, learning) for node in self.in_mode(training=True).nodes)

    def differentiable_in(self, names: Iterable[str]) -> set[str]:
        """Select the values that a gradient reaches from the outputs."""
        reached = set(self.outputs.values())
        for node in reversed(self.nodes):
            passes_back = (
                node.op != "stop_gradient" and self.types[node.outputs[0]].dtype == "float"
            )
            if passes_back and not reached.isdisjoint(node.outputs):
                reached.update(node.inputs)
        return reached.intersection(names)

    def reached_from(self, names: Iterable[str]) -> set[str]:
        """List the named values, and all that are computed from them."""
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def computing(self, outputs: dict[str, str]) -> "Graph":
        """Set other outputs, and drop all that neither they nor the updates need."""
        needed, nodes = {*outputs.values(), *self.updates, *self.updates.values()}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(
            self,
            inputs={name: each for name, each in self.inputs.items() if name in needed},
            parameters={name: each for name, each in self.parameters.items() if name in needed},
            nodes=tuple(reversed(nodes)),
            outputs=outputs,
        )

    def to_json(self) -> str:
        scopes = {scope: n for n, scope in enumerate(dict.fromkeys(e.scope for e in self.nodes))}
        nodes = [vars(node) | {"scope": scopes[node.scope]} for node in self.nodes]
        parts = asdict(replace(self, nodes=())) | {"nodes": nodes, "scopes": list(scopes)}
        stored = {"format_version": FORMAT_VERSION} | parts
        return json.dumps(stored, ensure_ascii=False, default=lambda array: array.tolist())

    @property
    def digest(self) -> str:
        """Digest what the graph computes in float32, wherever its code stands."""
        tags = (tuple(sorted(set(node.tags) - PRECISION)) for node in self.nodes)
        nodes = (
            replace(e, tags=own, scope=Scope()) for e, own in zip(self.nodes, tags, strict=True)
        )
        return hashlib.sha256(replace(self, nodes=tuple(nodes)).to_json().encode()).hexdigest()

    @property
    def precision_digest(self) -> str:
        """Digest the tags that count only in a mixed precision. Empty if there are none."""
        found = [
            (n, sorted(own)) for n, e in enumerate(self.nodes) if (own := PRECISION & {*e.tags})
        ]
        return hashlib.sha256(json.dumps(found).encode()).hexdigest() if found else ""

    @property
    def structure(self) -> list[object]:
        """What is left without the names of values, and without layers, tags and scopes."""
        numbers = {v: n for n, v in enumerate(v for node in self.nodes for v in node.outputs)}
        nodes = [(e.op, [numbers.get(v, v) for v in e.inputs], e.attributes) for e in self.nodes]
        ends = (self.outputs, self.updates)
        return [*nodes, *({name: numbers.get(v, v) for name, v in each.items()} for each in ends)]

    def write(self, path: Path) -> None:
        write_atomically(path, self.to_json() + "\n")

    @classmethod
    def read(cls, path: Path) -> "Graph":
        with naming(path):
            return cls.from_json(path.read_text(encoding="utf-8"))

    @classmethod
    def from_json(cls, text: str) -> "Graph":
        stored = _with_tuples(json.loads(text))
        if stored["format_version"] > FORMAT_VERSION:
            raise CrosstrainError("this graph comes from a newer crosstrain; upgrade it")
        scopes = [*(Scope(*each) for each in stored.get("scopes", ())), Scope()]
        return cls(
            {name: Input(**each) for name, each in stored["inputs"].items()},
            {
                name: Parameter(**each | {"init": Init(**each["init"])})
                for name, each in stored["parameters"].items()
            },
            tuple(Node(**e | {"scope": scopes[e.get("scope", -1)]}) for e in stored["nodes"]),
            stored["outputs"],
            stored["updates"],
            stored.get("imports", {}),
        )


def is_figure(label: str) -> bool:
    return label in (OWN_LOSS, PENALTY) or label.startswith(METRIC)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
