"""How a graph's figures are computed when threads, workers or micro-batches divide a batch.

A figure is *additive* if it is linear in its sums over the batch, as a mean over the examples or
over their unpadded tokens is. Each share then computes its own part, given the sums that follow
from the examples alone. Any other figure, such as a Dice loss, needs its sums all-reduced. A graph
that mixes examples in any other way is not divided at all.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import METRIC, Fields, Graph, Input, Node
from crosstrain.graph.on_host import NUMPY, values_of
from crosstrain.graph.operations import BATCH
from crosstrain.graph.rewrites.exact import in_exact_forms

PART = "part/"
"""The prefix of a share's part of a loss, and of a metric's sum over the share's examples."""
_SIZE, _TOTAL = "batch/size", "batch/total"
_OVER_BATCH = ("batch_sum", "batch_size")
_LINEAR = (
    *("identity", "add", "subtract", "negative", "sum", "mean", "stop_gradient"),
    *("reshape", "transpose", "concat", "slice", "split"),
)


@dataclass(frozen=True)
class Division:
    graph: Graph

    @cached_property
    def mixing(self) -> Node | None:
        """The first node that needs the whole batch in one place."""
        return next((node for node in self.graph.nodes if "mixes" in node.tags), None)

    @cached_property
    def reducing(self) -> Node | None:
        """The first node because of which the gradient is no sum over parts of the batch."""
        losses = (label for label in self.graph.figures if not label.startswith(METRIC))
        return self.mixing or next(filter(None, map(self._not_additive, losses)), None)

    @cached_property
    def is_by_example(self) -> bool:
        """Whether the shares of a batch need nothing from each other."""
        model = self.graph.computing(self.graph.predictions)
        is_additive = not any(map(self._not_additive, self.graph.figures))
        return is_additive and not (self.mixing or any(model.of_op(*_OVER_BATCH)))

    @cached_property
    def totals(self) -> Graph:
        """The sums that follow from the examples alone, which the host works out for the shares."""
        additive = (self._own(e) for e in self.graph.figures if not self._not_additive(e))
        sums = (node.outputs[0] for own in additive for node in own.of_op("batch_sum"))
        outputs = {f"{_TOTAL}{value}": value for value in sums if value in self._on_host}
        return in_exact_forms(replace(self._training, updates={}).computing(outputs))

    def inputs(self, whole: Fields, size: int, rows: int) -> Fields:
        """Make the inputs that `with_parts` adds, from the fields of a whole batch of `size`."""
        values = values_of(self.totals, whole)
        found = {_SIZE: size} | {name: values[v] for name, v in self.totals.outputs.items()}
        return {name: np.full((rows, *np.shape(x)), x, np.float64) for name, x in found.items()}

    def with_parts(self, graph: Graph) -> Graph:
        """Add an output under PART for each figure. `graph` is this one, with further outputs."""
        if not graph.figures:
            return graph
        b = Builder()
        names = b.copy(graph)
        outputs = {label: names[value] for label, value in graph.outputs.items()}
        b.layer, b.tags = "loss", ("float32",)
        sizes = b.declare(Input(_SIZE, (BATCH,), "float", "target"))
        size, count = b.max(sizes, axes=(0,)), b.sum(b.divide(sizes, sizes), axes=(0,))
        share = b.divide(count, size)
        for label, value in graph.figures.items():
            own = dict(names)
            for node in () if self._not_additive(label) else self._tail(label):
                b.tags, inputs = node.tags, [own[each] for each in node.inputs]
                if (name := f"{_TOTAL}{node.outputs[0]}") in self.totals.outputs:
                    shape = (BATCH, *graph.types[node.outputs[0]].shape)
                    made = b.max(b.declare(Input(name, shape, "float", "target")), axes=(0,))
                elif node.op == "batch_sum":
                    # Scaled up to the whole batch, so that constant terms also count once in all.
                    made = b.divide(b.sum(*inputs, **node.attributes), share)
                else:
                    made = (
                        size
                        if node.op == "batch_size"
                        else b.node(node.op, *inputs, **node.attributes)
                    )
                own.update(
                    zip(node.outputs, (made,) if isinstance(made, str) else made, strict=True)
                )
            b.tags = ("float32",)
            weight = count if label.startswith(METRIC) else share
            outputs[PART + label] = b.multiply(own[value], weight)
        return replace(b.finish(outputs), imports=graph.imports)

    @cached_property
    def _training(self) -> Graph:
        return self.graph.in_mode(training=True)

    def _own(self, label: str) -> Graph:
        return replace(self._training, updates={}).computing({label: self.graph.outputs[label]})

    def _tail(self, label: str) -> list[Node]:
        """List a figure's nodes from its sums over the batch onwards."""
        own = self._own(label)
        after = own.reached_from(node.outputs[0] for node in own.of_op(*_OVER_BATCH))
        return [node for node in own.nodes if node.outputs[0] in after]

    @cached_property
    def _on_host(self) -> set[str]:
        known = set(self.graph.fields)
        for node in self._training.nodes:
            if node.op in NUMPY and known.issuperset(node.inputs):
                known.update(node.outputs)
        return known

    def _not_additive(self, label: str) -> Node | None:
        """Find the first node that is not linear in the figure's sums."""
        if self.mixing:
            return self.mixing
        types, summed = self.graph.types, set[str]()
        for node in self._tail(label):
            places = [n for n, value in enumerate(node.inputs) if value in summed]
            is_linear = (
                node.op in _LINEAR
                or (node.op == "cast" and node.attributes["dtype"] == "float")
                or (node.op == "multiply" and len(places) == 1)
                or (node.op == "divide" and places == [0])
                or (node.op == "where" and 0 not in places)
            ) and min(types[node.outputs[0]].shape, default=0) >= 0
            if node.op == "batch_norm_training" or (places and not is_linear):
                return node
            if places or (node.op == "batch_sum" and node.outputs[0] not in self._on_host):
                summed.update(node.outputs)
        return None
