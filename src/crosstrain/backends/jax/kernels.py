"""JAX's own forms of the high-level operations.

GRUs, plain RNNs and CTC keep their default forms, each a `lax.scan` as in Flax and Optax.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from crosstrain.backends import kernels, lstm
from crosstrain.backends.api import Value
from crosstrain.backends.jax.ops import Operations
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import Pads, Pair, Shape, edges_of


class Kernels(Operations):
    group_norm = kernels.group_norm

    def has_kernel(self, node: Node, graph: Graph) -> bool:
        is_usual = node.op != "lstm" or kernels.is_usual_recurrence(node, graph)
        return is_usual and super().has_kernel(node, graph)

    def lstm(self, x: Value, lengths: Value, reverse: bool, **given: Any) -> list[Value]:
        """As in Flax, a step of `stock` multiplies its own input."""
        if self.spec.is_tuned_on_cpu:
            return lstm.lstm(self, x, lengths, reverse, **given)
        kernel, recurrent, *biases = (given[name] for name in kernels.RECURRENT_WEIGHTS)
        bias = sum(each for each in biases if each is not None)
        zeros = jnp.zeros((x.shape[0], recurrent.shape[1]), x.dtype)
        first = [zeros if given[name] is None else given[name] for name in "hc"]
        kernel, recurrent = kernel.T, recurrent.T

        def step(state: list[Value], row: Value) -> tuple[list[Value], Value]:
            gates = self.matmul(row, kernel) + self.matmul(state[0], recurrent) + bias
            i, f, g, o = jnp.split(gates, 4, 1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return [h, c], h

        def run(x: Value, reverse: bool = False) -> list[Value]:
            last, y = lax.scan(step, first, x.swapaxes(0, 1), reverse=reverse)
            return [y.swapaxes(0, 1), *last]

        if lengths is None:
            return run(x, reverse)
        return kernels.over_steps(self, run, x, first[0], lengths, reverse)

    def conv_transpose(
        self,
        x: Value,
        kernel: Value,
        strides: Shape,
        pads: Pads,
        dilations: Shape,
        groups: int,
        layout: str,
        kernel_layout: str,
    ) -> Value:
        *size, outputs, _ = kernel.shape
        by_group = jnp.flip(kernel, range(len(size))).reshape(*size, outputs, groups, -1)
        turned = by_group.swapaxes(-1, -3).reshape(*size, -1, groups * outputs)
        reaches = ((length - 1) * gap for length, gap in zip(size, dilations, strict=True))
        sides = zip(reaches, pads[::2], pads[1::2], strict=True)
        return lax.conv_general_dilated(
            x,
            turned,
            (1,) * len(size),
            [(reach - before, reach - after) for reach, before, after in sides],
            strides,
            dilations,
            (layout, kernel_layout, layout),
            groups,
            precision=self.precision,
        )

    def unfold(self, x: Value, size: Pair, strides: Pair, pads: Pads, dilations: Pair) -> Value:
        window = size, strides, edges_of(pads)[1:-1], None, dilations
        patches = lax.conv_general_dilated_patches(x, *window, precision=self.precision)
        return patches.reshape(*patches.shape[:2], -1)
