"""JAX's own forms of the high-level operations.

Recurrent layers and CTC keep their default forms, each a `lax.scan` as in Flax and Optax.
"""

import jax.numpy as jnp
from jax import lax

from crosstrain.backends import kernels
from crosstrain.backends.api import Value
from crosstrain.backends.jax.ops import Operations
from crosstrain.graph.operations import Pads, Pair, Shape, edges_of


class Kernels(Operations):
    group_norm = kernels.group_norm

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
