"""The ways to pool a map that is in slabs, which runs over height, width, examples and channels."""

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import Node
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.windows import Window


def as_one_image(builder: Builder, node: Node, x: str) -> str:
    """To a pool, the slabs are the channels of one image."""
    height, width, examples, channels = builder.shape(x)
    x = builder.shaped(x, 1, height, width, None)
    y = builder.max_pool(x, **node.attributes | {"layout": "NHWC"})
    return builder.reshape(y, shape=(*builder.shape(y)[1:3], examples, channels))


class Comparisons:
    """A max-pool whose input is so ordered that each tap sees one run of whole slabs."""

    def __init__(self, window: Window) -> None:
        self._window, self._overlaps = window, window.size > window.stride
        self._down, self._across = _Lines(window, 0), _Lines(window, 1)
        height, width, _ = window.in_shape
        if self._overlaps:
            places = self._across.order[:, None] + np.arange(height) * width
        else:
            down, across = (e.order.reshape(window.size, -1) for e in (self._down, self._across))
            places = down[:, None, :, None] * width + across[:, None]
        self.order = places.ravel()

    def pool(self, builder: Builder, x: str) -> str:
        return self.pool_ordered(builder, picked(builder, x, self.order, self._window.in_shape))

    def pool_ordered(self, builder: Builder, x: str) -> str:
        (height, _, channels), (rows, columns, _) = self._window.in_shape, self._window.out_shape
        if self._overlaps:
            # Across comes first, so that a tie goes to the first in row order.
            places = self._down.order[:, None] + np.arange(columns) * height
            x = picked(builder, self._across.largest(builder, x), places.ravel(), (columns, height))
            x = self._down.largest(builder, x)
        else:
            taps = self._window.size**2
            x = builder.max_of_runs(
                builder.shaped(x, taps, None), starts=tuple(range(taps)), count=1
            )
        return builder.shaped(x, rows, columns, None, channels)


class _Lines:
    """One axis, dealt out by the stride."""

    def __init__(self, window: Window, axis: int) -> None:
        size, stride, self._count = window.size, window.stride, window.out_shape[axis]
        phases = [
            np.arange(self._count + (size - 1 - phase) // stride) * stride + phase
            for phase in range(min(stride, size))
        ]
        # Padding repeats the edge, which changes neither a maximum nor where its gradient goes.
        order = np.concatenate(phases) - window.pads[2 * axis]
        self.order = order.clip(0, window.in_shape[axis] - 1)
        starts = np.cumsum([0, *map(len, phases)]).tolist()
        self._starts = tuple(starts[tap % stride] + tap // stride for tap in range(size))

    def largest(self, builder: Builder, x: str) -> str:
        x = builder.shaped(x, len(self.order), None)
        return builder.max_of_runs(x, starts=self._starts, count=self._count)


def picked(builder: Builder, x: str, places: np.ndarray, area: Shape) -> str:
    slabs = builder.shaped(x, area[0] * area[1], None)
    return builder.take(slabs, builder.constant(places, "int"), axis=0)


def average_by_products(builder: Builder, window: Window, x: str) -> str:
    def weights(axis: int) -> str:
        taps = np.arange(window.in_shape[axis]) - window.starts(axis)[:, None]
        inside = (taps >= 0) & (taps < window.size)
        return builder.constant(inside / inside.sum(1, keepdims=True))

    x = builder.matmul(weights(0), builder.shaped(x, window.in_shape[0], None))
    y = builder.matmul(weights(1), builder.shaped(x, window.out_shape[0], window.in_shape[1], None))
    return builder.shaped(y, *window.out_shape[:2], None, window.out_shape[2])


def mean_by_product(builder: Builder, x: str) -> str:
    height, width, *slab = builder.shape(x)
    weights = builder.constant(np.full((1, height * width), 1 / (height * width)))
    y = builder.matmul(weights, builder.shaped(x, height * width, None))
    return builder.reshape(y, shape=tuple(slab))
