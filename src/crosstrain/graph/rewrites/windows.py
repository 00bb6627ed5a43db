"""The geometry of a convolution or a pool, for the rewrites that work it out tap by tap."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import RESULTS, Pads, Shape, Type, order_of

NOWHERE = 2**31 - 1
"""The index that stands for the padding."""


@dataclass(frozen=True)
class Window:
    in_shape: Shape
    """Height, width and channels, as is `out_shape`."""
    out_shape: Shape
    size: int
    stride: int
    pads: Pads
    groups: int = 1

    @classmethod
    def of(cls, graph: Graph, node: Node) -> "Window | None":
        """Return None unless the window is square and has no holes."""
        options, (x, *others) = node.attributes, (graph.types[v].shape for v in node.inputs)
        size = options.get("size") or [others[0][options["kernel_layout"].index(a)] for a in "HW"]
        dilations, strides = options.get("dilations", (1,)), options["strides"]
        if len(set(size)) > 1 or len(set(strides)) > 1 or max(dilations) > 1:
            return None
        in_shape, out_shape = (
            tuple(shape[axis] for axis in order_of(options["layout"], "HWC"))
            for shape in (x, graph.types[node.outputs[0]].shape)
        )
        groups = options.get("groups", 1)
        return cls(in_shape, out_shape, size[0], strides[0], options["pads"], groups)

    @classmethod
    def over(cls, slabs: Shape, kernel: Shape, options: dict[str, Any]) -> "Window":
        """Describe a convolution of a map in slabs, from the shapes that a backend is given."""
        y = RESULTS["conv2d"](Type(slabs), Type(kernel), **options)
        assert isinstance(y, Type)
        in_shape, out_shape = ((h, w, c) for h, w, _, c in (slabs, y.shape))
        pads, groups = tuple(options["pads"]), options["groups"]
        return cls(in_shape, out_shape, kernel[0], options["strides"][0], pads, groups)

    def starts(self, axis: int) -> np.ndarray:
        """Where each window begins along an axis. On the padding that is below 0."""
        return np.arange(self.out_shape[axis]) * self.stride - self.pads[2 * axis]

    def period(self, axis: int) -> int:
        """The shortest along an axis in which no window wraps round onto the other edge."""
        reach, pad = (self.out_shape[axis] - 1) * self.stride + self.size, self.pads[2 * axis]
        return max(self.in_shape[axis] + pad, reach - pad)

    @property
    def planes(self) -> int:
        """How many real planes a map has in the Fourier domain."""
        return (self.period(1) // 2 + 1) * 3 * self.period(0)

    @property
    def turned(self) -> "Window":
        """The same window with rows and columns exchanged."""
        in_shape, out_shape = ((w, h, c) for h, w, c in (self.in_shape, self.out_shape))
        pads = (*self.pads[2:], *self.pads[:2])
        return replace(self, in_shape=in_shape, out_shape=out_shape, pads=pads)

    def sources(self) -> np.ndarray:
        """For each place of the output and each tap, the place of the input, all by columns."""

        def along(axis: int) -> np.ndarray:
            places = self.starts(axis)[:, None] + np.arange(self.size)
            return np.where((places >= 0) & (places < self.in_shape[axis]), places, -1)

        across, down = along(1)[:, None, :, None], along(0)[None, :, None, :]
        places = np.where((across < 0) | (down < 0), NOWHERE, across * self.in_shape[0] + down)
        return places.reshape(-1, self.size**2)

    def readers(self) -> np.ndarray:
        """For each place of the input and each tap, the place of the output that sees it."""
        sources = self.sources()
        places, taps = np.nonzero(sources != NOWHERE)
        readers = np.full((self.in_shape[0] * self.in_shape[1], self.size**2), NOWHERE)
        readers[sources[places, taps], taps] = places
        return readers

    def plane_sources(self) -> np.ndarray:
        """For each tap, channel and output place, the input's place among its channels' planes."""
        places, (height, width, channels) = self.sources().T[:, None], self.in_shape
        index = places + np.arange(channels)[:, None] * height * width
        return np.where(places == NOWHERE, NOWHERE, index)
