"""A graph as one function, which returns its output and the function for the way back."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from paddle import _C_ops as ops

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.paddle.fast import convolutions, pools
from crosstrain.backends.paddle.fast.kernels import (
    affine,
    column_sums,
    shaped,
    tensor,
    where_positive,
)
from crosstrain.backends.paddle.fast.shard import Backward, Layer, Shard, load, unload
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph, Node
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.windows import Window

_NEW_OUTPUT = ("conv2d", "linear", "bias_add", "batch_norm", "batch_norm_training", "add")
"""No gradient needs what these give, so its only reader may write over it."""
_WINDOWED = ("conv2d", "max_pool", "avg_pool")
_OTHERS = ("relu", "relu6", "dropout", "identity", "flatten", "global_avg_pool")


def supports(graph: Graph) -> bool:
    def is_known(node: Node) -> bool:
        if node.op in _WINDOWED and not Window.of(graph, node):
            return False
        shapes = {graph.types[value].shape for value in node.inputs}
        if node.op == "add" and (len(shapes) > 1 or graph.parameters.keys() & node.inputs):
            return False
        is_last = node.attributes.get("axis") in (None, len(graph.types[node.inputs[0]].shape) - 1)
        return is_last and node.attributes.get("layout", "NHWC") == "NHWC"

    # An import may hold its tensors in any layout, and read them from anywhere.
    if any(each.init.distribution == "imported" for each in graph.parameters.values()):
        return False
    known = all(node.op in (*_NEW_OUTPUT, *_WINDOWED, *_OTHERS) for node in graph.nodes)
    return known and all(map(is_known, graph.nodes))


class _Step(NamedTuple):
    layer: Callable[..., tuple[Value, Backward]]
    inputs: tuple[str, ...]
    output: str
    spent: list[str]


class Layers:
    """Each variable is the transpose of its tensor in files."""

    def __init__(self, spec: NetworkSpec, shard_size: int) -> None:
        self.dtype, self._graph = spec.dtype, spec.ordered
        graph, self._shard_size = self._graph, shard_size
        self.variables = {
            name: tensor(np.zeros(each.shape[::-1], self.dtype))
            for name, each in graph.parameters.items()
        }
        self.convolutions: list[convolutions.Convolution] = []
        self._learning = graph.reached_from(graph.trainable)
        self._observed = {value: layer for layer, value in graph.layer_outputs.items()}
        uses = Counter(value for node in graph.nodes for value in node.inputs)
        last_reader = {value: node for node in graph.nodes for value in node.inputs}
        self._steps: list[_Step] = []
        for before, node in zip((None, *graph.nodes), graph.nodes, strict=False):
            inputs = node.inputs if node.op == "add" else node.inputs[:1]
            spent = [value for value in set(inputs) if last_reader[value] is node]
            follows = before and before.outputs[0] == inputs[0] and uses[inputs[0]] == 1
            if before and follows and node.op == "max_pool" and self._is_thin(before):
                _, inputs, _, spent = self._steps.pop()
                layer = self._convolve_and_pool(before, node)
            elif node.op == "relu":
                layer = partial(_relu, reuse=bool(before and follows and before.op in _NEW_OUTPUT))
            else:
                layer = self._layer(node)
            self._steps.append(_Step(layer, inputs, node.outputs[0], spent))

    def run(self, x: Value, shard: Shard) -> tuple[Value, Callable[[Value], None]]:
        values, tape = {INPUTS: x}, list[tuple[_Step, Backward]]()
        for step in self._steps:
            values[step.output], back = step.layer(*map(values.get, step.inputs), shard)
            if shard.shared_sum and step.output in self._learning:
                tape.append((step, back))
            del back
            for name in step.spent:
                del values[name]
            self._observe(step.output, values[step.output], shard)
        last = self._graph.outputs[OUTPUTS]

        def backward(dy: Value) -> None:
            gradients = {last: dy}
            # Each step frees what it kept from the forward pass.
            while tape:
                step, back = tape.pop()
                dx = back(gradients.pop(step.output))
                for name in filter(self._learning.__contains__, step.inputs):
                    gradients[name] = ops.add(gradients[name], dx) if name in gradients else dx

        return values[last], backward

    def _observe(self, name: str, value: Value, shard: Shard) -> None:
        if shard.outputs is not None and name in self._observed:
            shard.outputs[self._observed[name]] = unload(value, self._shape(name))

    def _shape(self, value: str) -> Shape:
        return self._graph.types[value].shape[1:]

    def _window(self, node: Node) -> Window:
        window = Window.of(self._graph, node)
        assert window
        return window

    def _layer(self, node: Node) -> Callable[..., tuple[Value, Backward]]:
        x, *others = node.inputs
        passes_back, learns = x in self._learning, not self._learning.isdisjoint(others)
        match node.op:
            case "conv2d":
                window, weight = self._window(node), self.variables[others[0]]
                kind = convolutions.choose(window, self._shard_size, passes_back)
                self.convolutions.append(kind(window, weight, passes_back, learns))
                return self._weighted(node, self.convolutions[-1])
            case "linear":
                wanted = (self.variables[others[0]], passes_back, learns)
                return self._weighted(node, lambda x, _: convolutions.multiply(x, *wanted))
            case "bias_add":
                return partial(self._bias, others[0])
            case "max_pool":
                return pools.MaxPool(self._window(node))
            case "avg_pool" | "global_avg_pool":
                window_if_any = self._window(node) if node.op == "avg_pool" else None
                return pools.average(self._shape(x), window_if_any, self.dtype)
            case "batch_norm" | "batch_norm_training":
                return partial(self._batch_norm, node)
            case "dropout":
                return partial(self._dropout, others[0], node.attributes["rate"])
            case "flatten":
                return partial(_flatten, self._shape(x))
            case "add":
                return lambda a, b, _: (ops.add(a, b), _unchanged)
            case "identity":
                return lambda x, _: (x, _unchanged)
        return _relu6

    def _is_thin(self, node: Node) -> bool:
        return node.op == "conv2d" and isinstance(self.convolutions[-1], convolutions.Thin)

    def _convolve_and_pool(self, conv: Node, node: Node) -> Layer:
        """The convolution gives its places in the order that the pool wants, at no cost."""
        plain, pool = self.convolutions[-1], pools.MaxPool(self._window(node), arranged=True)
        thin = convolutions.Thin(plain.window, plain.weight, False, plain.learns, pool.order)
        arranged = self._weighted(conv, thin)

        def layer(x: Value, shard: Shard) -> tuple[Value, Backward]:
            if shard.outputs is not None:
                # The pool's order may leave places out.
                self._observe(conv.outputs[0], self._weighted(conv, plain)(x, shard)[0], shard)
            x, through_conv = arranged(x, shard)
            y, through_pool = pool(x, shard)
            return y, lambda dy: through_conv(through_pool(dy))

        return layer

    def _weighted(
        self, node: Node, linear: Callable[[Value, int], tuple[Value, convolutions.Gradients]]
    ) -> Layer:
        _, weight, *bias = node.inputs

        def layer(x: Value, shard: Shard) -> tuple[Value, Backward]:
            y, gradients = linear(x, shard.examples)

            def backward(dy: Value) -> Value:
                dx, dw = gradients(dy)
                if weight in self._learning:
                    shard.gradients[weight] = dw
                    shard.gradients.update({name: column_sums(dy, shard.examples) for name in bias})
                return dx

            return affine(y, shift=self.variables[bias[0]], reuse=True) if bias else y, backward

        return layer

    def _bias(self, bias: str, x: Value, shard: Shard) -> tuple[Value, Backward]:
        def backward(dy: Value) -> Value:
            if bias in self._learning:
                shard.gradients[bias] = column_sums(dy, shard.examples)
            return dy

        return affine(x, shift=self.variables[bias]), backward

    def _dropout(self, mask: str, rate: float, x: Value, shard: Shard) -> tuple[Value, Backward]:
        if not shard.shared_sum:
            return x, _unchanged
        factors = ops.scale_(load(shard.masks[mask], self.dtype), 1 / (1 - rate), 0.0, True)
        return ops.multiply(x, factors), lambda dy: ops.multiply(dy, factors)

    def _batch_norm(self, node: Node, x: Value, shard: Shard) -> tuple[Value, Backward]:
        weight, bias, stored_mean, stored_variance = (self.variables[n] for n in node.inputs[1:])
        shared_sum, epsilon = shard.shared_sum, node.attributes["epsilon"]
        if node.op == "batch_norm" or not shared_sum:
            scale = weight * ops.rsqrt(stored_variance + epsilon)
            return affine(x, scale, bias - stored_mean * scale), lambda dy: affine(dy, scale)
        share = shard.present / (shard.total * math.prod(self._shape(node.inputs[0])[:-1]))

        def means(*sums: Value) -> list[Value]:
            return shared_sum.sum(shard.number, [ops.scale(x, share, 0.0, True) for x in sums])

        (mean,) = means(column_sums(x, shard.examples))
        centred = affine(x, shift=-mean)
        (variance,) = means(column_sums(ops.square(centred), shard.examples))
        inverse = ops.rsqrt(variance + epsilon)
        scale, momentum = weight * inverse, node.attributes["momentum"]
        if shard.number == 0:
            for stored, seen in ((stored_mean, mean), (stored_variance, variance)):
                ops.add_(ops.scale_(stored, momentum, 0.0, True), seen * (1 - momentum))

        def backward(dy: Value) -> Value:
            d_bias = column_sums(dy, shard.examples)
            d_weight = column_sums(ops.multiply(dy, centred), shard.examples) * inverse
            shard.gradients.update(zip(node.inputs[1:3], (d_weight, d_bias), strict=True))
            level, slope = means(d_bias, d_weight)
            # The row that stands in for an empty share must pass nothing back.
            pull = scale * -float(shard.present)
            dx = affine(centred, pull * slope * inverse, pull * level, reuse=True)
            return ops.add_(dx, affine(dy, scale))

        return affine(centred, scale, bias), backward


def _unchanged(dy: Value) -> Value:
    return dy


def _relu(x: Value, shard: Shard, reuse: bool) -> tuple[Value, Backward]:
    y = ops.relu_(x) if reuse else ops.relu(x)
    return y, lambda dy: where_positive(y, dy)


def _relu6(x: Value, shard: Shard) -> tuple[Value, Backward]:
    y = ops.relu6(x)
    return y, lambda dy: ops.relu6_grad(y, dy)


def _flatten(shape: Shape, x: Value, shard: Shard) -> tuple[Value, Backward]:
    height, width, channels = shape

    def backward(dy: Value) -> Value:
        maps = ops.transpose(shaped(dy, -1, channels, height, width), [3, 2, 0, 1])
        return shaped(maps.contiguous(), -1, channels)

    maps = ops.transpose(shaped(x, width, height, -1, channels), [2, 3, 1, 0])
    return shaped(maps.contiguous(), shard.examples, -1), backward
