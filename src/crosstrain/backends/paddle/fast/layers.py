"""A model as one function, which returns its output and the function for the way back."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from paddle import _C_ops as ops

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Value
from crosstrain.backends.paddle.fast import convolutions, pools
from crosstrain.backends.paddle.fast.kernels import (
    affine,
    column_sums,
    shaped,
    tensor,
    where_positive,
)
from crosstrain.backends.paddle.fast.shard import Backward, Layer, Shard, load, unload
from crosstrain.models import nodes

_NEW_OUTPUT = nodes.Weighted | nodes.BatchNorm | nodes.Bias | nodes.Residual
"""Nothing else holds what these give, so the next layer may write over it."""


class Layers:
    """A `passes_back` argument says whether anything below that layer learns."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.dtype = spec.dtype
        self.variables = {
            name: tensor(np.zeros(stored.shape[::-1], self.dtype))
            for name, stored in spec.graph.tensors.items()
        }
        self._trainable = frozenset(spec.graph.trainable)
        self.convolutions: list[convolutions.Convolution] = []
        self.run = self._chain(spec.nodes, passes_back=False)

    def _learns(self, *layers: nodes.Node) -> bool:
        return any(
            f"{node.name}.{role}" in self._trainable
            for node in nodes.walk(layers)
            for role in ("weight", "bias")
        )

    def _chain(self, layers: tuple[nodes.Node, ...], passes_back: bool) -> Layer:
        steps: list[tuple[nodes.Node, Layer, bool]] = []
        for position, node in enumerate(layers):
            before = layers[position - 1] if position else None
            learns = passes_back or self._learns(node)
            if isinstance(node, nodes.MaxPool) and self._is_thin(before):
                steps.pop()
                layer = self._convolve_and_pool(node)
            elif isinstance(node, nodes.Relu):
                layer = partial(_relu, reuse=isinstance(before, _NEW_OUTPUT))
            else:
                layer = self._layer(node, passes_back)
            steps.append((node, layer, learns))
            passes_back = learns

        def chain(x: Value, shard: Shard) -> tuple[Value, Backward]:
            tape: list[Backward] = []
            for node, layer, learns in steps:
                x, back = layer(x, shard)
                if learns and shard.shared_sum:
                    tape.append(back)
                del back
                if shard.outputs is not None and not isinstance(node, nodes.Bias):
                    shard.outputs[node.name] = unload(x, node.out_shape)

            def backward(dy: Value) -> Value:
                # Each step frees what it kept from the forward pass.
                while tape:
                    dy = tape.pop()(dy)
                return dy

            return x, backward

        return chain

    def _layer(self, node: nodes.Node, passes_back: bool) -> Layer:
        match node:
            case nodes.Conv():
                kind = convolutions.choose(node, passes_back)
                self.convolutions.append(kind(node, self._own(node, "weight"), passes_back))
                return self._weighted(node, self.convolutions[-1])
            case nodes.Dense():
                wanted = (self._own(node, "weight"), passes_back, not node.frozen)
                return self._weighted(node, lambda x, _: convolutions.multiply(x, *wanted))
            case nodes.Bias():
                return partial(self._bias, node)
            case nodes.MaxPool():
                return pools.MaxPool(node)
            case nodes.AvgPool() | nodes.GlobalAvgPool():
                return pools.average(node, self.dtype)
            case nodes.BatchNorm():
                return partial(self._batch_norm, node)
            case nodes.Dropout():
                return partial(self._dropout, node)
            case nodes.Residual():
                main, beside = (self._chain(b, passes_back) for b in (node.layers, node.shortcut))
                return partial(_residual, main, beside, passes_back)
            case nodes.Flatten():
                return partial(_flatten, node)
        assert isinstance(node, nodes.Relu6)
        return _relu6

    def _own(self, node: nodes.Node, role: str) -> Value:
        return self.variables[f"{node.name}.{role}"]

    def _is_thin(self, node: nodes.Node | None) -> bool:
        last = self.convolutions[-1] if self.convolutions else None
        return isinstance(last, convolutions.Thin) and last.node is node

    def _convolve_and_pool(self, node: nodes.MaxPool) -> Layer:
        """The convolution gives its places in the order that the pool wants, at no cost."""
        plain, pool = self.convolutions[-1], pools.MaxPool(node, arranged=True)
        conv = plain.node
        arranged = self._weighted(conv, convolutions.Thin(conv, plain.weight, False, pool.order))

        def layer(x: Value, shard: Shard) -> tuple[Value, Backward]:
            if shard.outputs is not None:
                # The pool's order may leave places out.
                whole = self._weighted(conv, plain)(x, shard)[0]
                shard.outputs[conv.name] = unload(whole, conv.out_shape)
            x, through_conv = arranged(x, shard)
            y, through_pool = pool(x, shard)
            return y, lambda dy: through_conv(through_pool(dy))

        return layer

    def _weighted(
        self,
        node: nodes.Weighted,
        linear: Callable[[Value, int], tuple[Value, convolutions.Gradients]],
    ) -> Layer:
        def layer(x: Value, shard: Shard) -> tuple[Value, Backward]:
            y, gradients = linear(x, shard.examples)

            def backward(dy: Value) -> Value:
                dx, dw = gradients(dy)
                if not node.frozen:
                    shard.gradients[f"{node.name}.weight"] = dw
                    if node.bias:
                        shard.gradients[f"{node.name}.bias"] = column_sums(dy, shard.examples)
                return dx

            return affine(
                y, shift=self._own(node, "bias"), reuse=True
            ) if node.bias else y, backward

        return layer

    def _bias(self, node: nodes.Bias, x: Value, shard: Shard) -> tuple[Value, Backward]:
        def backward(dy: Value) -> Value:
            if self._learns(node):
                shard.gradients[f"{node.name}.bias"] = column_sums(dy, shard.examples)
            return dy

        return affine(x, shift=self._own(node, "bias")), backward

    def _dropout(self, node: nodes.Dropout, x: Value, shard: Shard) -> tuple[Value, Backward]:
        if not (shard.shared_sum and node.rate):
            return x, lambda dy: dy
        factors = ops.scale_(
            load(shard.masks[node.name], self.dtype), 1 / (1 - node.rate), 0.0, True
        )
        return ops.multiply(x, factors), lambda dy: ops.multiply(dy, factors)

    def _batch_norm(self, node: nodes.BatchNorm, x: Value, shard: Shard) -> tuple[Value, Backward]:
        weight, bias, stored_mean, stored_variance = (self._own(node, r) for r in node.tensors)
        shared_sum = shard.shared_sum
        if node.frozen or not shared_sum:
            scale = weight * ops.rsqrt(stored_variance + node.epsilon)
            return affine(x, scale, bias - stored_mean * scale), lambda dy: affine(dy, scale)
        share = shard.present / (shard.total * math.prod(node.in_shape[:-1]))

        def means(*sums: Value) -> list[Value]:
            return shared_sum.sum(
                shard.number, [ops.scale(each, share, 0.0, True) for each in sums]
            )

        (mean,) = means(column_sums(x, shard.examples))
        centred = affine(x, shift=-mean)
        (variance,) = means(column_sums(ops.square(centred), shard.examples))
        inverse = ops.rsqrt(variance + node.epsilon)
        scale = weight * inverse
        if shard.number == 0:
            for stored, seen in ((stored_mean, mean), (stored_variance, variance)):
                ops.add_(ops.scale_(stored, node.momentum, 0.0, True), seen * (1 - node.momentum))

        def backward(dy: Value) -> Value:
            d_bias = column_sums(dy, shard.examples)
            d_weight = column_sums(ops.multiply(dy, centred), shard.examples) * inverse
            shard.gradients.update({f"{node.name}.weight": d_weight, f"{node.name}.bias": d_bias})
            level, slope = means(d_bias, d_weight)
            # The row that stands in for an empty share must pass nothing back.
            pull = scale * -float(shard.present)
            dx = affine(centred, pull * slope * inverse, pull * level, reuse=True)
            return ops.add_(dx, affine(dy, scale))

        return affine(centred, scale, bias), backward


def _relu(x: Value, shard: Shard, reuse: bool) -> tuple[Value, Backward]:
    y = ops.relu_(x) if reuse else ops.relu(x)
    return y, lambda dy: where_positive(y, dy)


def _relu6(x: Value, shard: Shard) -> tuple[Value, Backward]:
    y = ops.relu6(x)
    return y, lambda dy: ops.relu6_grad(y, dy)


def _residual(
    main: Layer, shortcut: Layer, passes_back: bool, x: Value, shard: Shard
) -> tuple[Value, Backward]:
    (y, through_main), (beside, through_shortcut) = main(x, shard), shortcut(x, shard)

    def backward(dy: Value) -> Value:
        both = through_main(dy), through_shortcut(dy)
        return ops.add(*both) if passes_back else None

    return ops.add(y, beside), backward


def _flatten(node: nodes.Flatten, x: Value, shard: Shard) -> tuple[Value, Backward]:
    if len(node.in_shape) == 1:
        return x, lambda dy: dy
    height, width, channels = node.in_shape

    def backward(dy: Value) -> Value:
        maps = ops.transpose(shaped(dy, -1, channels, height, width), [3, 2, 0, 1])
        return shaped(maps.contiguous(), -1, channels)

    maps = ops.transpose(shaped(x, width, height, -1, channels), [2, 3, 1, 0])
    return shaped(maps.contiguous(), shard.examples, -1), backward
