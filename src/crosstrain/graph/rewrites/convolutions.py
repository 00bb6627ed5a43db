"""Convolutions as matrix products, for the shapes at which those beat a CPU's own kernels.

Inside, a map runs over width, height, examples and channels.
"""

from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import order_of
from crosstrain.graph.rewrites import fourier
from crosstrain.graph.rewrites.windows import NOWHERE, Window

Method = Literal["fourier", "taps"]
DESCRIPTIONS: dict[Method, str] = {
    "fourier": "convolutions as products in the Fourier domain",
    "taps": "taps on padding skipped in small maps",
}
_FOURIER_SAVING = 1.05


def method_for(window: Window | None) -> Method | None:
    """From a count of the work, never from a timing, so that a rerun gives the same bits."""
    if window is None or window.groups > 1:
        return None
    # Moving each tap's result about costs as much as 32 more input channels would.
    by_taps = (window.sources() != NOWHERE).mean() * (1 + 32 / window.in_shape[-1])
    if fourier.saving(window) * min(1, by_taps) > _FOURIER_SAVING:
        return "fourier"
    return "taps" if 0 < by_taps < 1 else None


def as_products(graph: Graph, methods: Collection[Method]) -> tuple[Graph, list[Method]]:
    """Also returns those of the methods that found a use."""
    used = set()

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        window = Window.of(graph, node) if node.op == "conv2d" else None
        if not window or (method := method_for(window)) not in methods:
            return None
        used.add(method)
        (x, kernel, *bias), layout = (names[v] for v in node.inputs), node.attributes["layout"]
        x = builder.transpose(x, order=order_of(layout, "WHNC"))
        kernel = builder.transpose(kernel, order=order_of(node.attributes["kernel_layout"], "WHIO"))
        y = (_by_fourier if method == "fourier" else _by_taps)(builder, window, x, kernel)
        height, width, filters = window.out_shape
        y = builder.reshape(y, shape=(width, height, builder.shape(x)[2], filters))
        y = builder.transpose(y, order=order_of("WHNC", layout))
        return builder.bias_add(y, *bias, axis=layout.index("C")) if bias else y

    return rewritten(graph, rule), [method for method in DESCRIPTIONS if method in used]


def _shaped(builder: Builder, x: str, *shape: int | None) -> str:
    """None stands for the length that is left."""
    left = int(np.prod(builder.shape(x)) // np.prod([length for length in shape if length]))
    return builder.reshape(x, shape=tuple(length or left for length in shape))


def _by_fourier(builder: Builder, window: Window, x: str, kernel: str) -> str:
    def times(matrix: np.ndarray, x: str, *stack: int) -> str:
        # oneDNN and MKL are quicker when they are handed the transpose.
        x = _shaped(builder, x, *stack, matrix.shape[1], None)
        return builder.matmul(builder.constant(matrix.T.copy()), x, transpose_a=True)

    matrices, inputs, filters = fourier.transforms(window), window.in_shape[2], window.out_shape[2]
    columns, planes = len(matrices.across) // 2, len(matrices.kernel)
    kernel = _shaped(builder, times(matrices.kernel, kernel), planes, inputs, filters)
    seen = times(matrices.down, times(matrices.across, x), columns)
    y = builder.matmul(_shaped(builder, seen, planes, None, inputs), kernel)
    y = times(matrices.back_across, times(matrices.back_down, y, columns))
    # A window of zeros must give exactly zero, or rounding would open a ReLU after it.
    sizes = _shaped(builder, builder.abs(builder.stop_gradient(x)), None, inputs)
    sizes = builder.matmul(sizes, builder.constant(np.ones((inputs, 1))))
    sizes = times(matrices.reach_down, times(matrices.reach_across, sizes), window.out_shape[1])
    alive = _shaped(builder, builder.sign(sizes), None, 1)
    return builder.straight_through(_shaped(builder, y, None, filters), alive)


def _by_taps(builder: Builder, window: Window, x: str, kernel: str) -> str:
    """One product a tap, over just the places where it is not on the padding."""
    (height, width, inputs), places = window.in_shape, window.sources().T
    taps, targets = np.nonzero(places != NOWHERE)
    kernel = _shaped(builder, kernel, None, window.out_shape[2])
    kernels = builder.split(kernel, axis=0, lengths=(inputs,) * len(places))
    index = builder.constant(places[taps, targets], "int")
    picked = builder.take(_shaped(builder, x, height * width, None), index, axis=0)
    used, counts = (each.tolist() for each in np.unique(taps, return_counts=True))
    pieces = builder.split(picked, axis=0, lengths=tuple(counts))
    products = [
        _shaped(builder, builder.matmul(_shaped(builder, x, None, inputs), kernels[tap]), n, None)
        for x, tap, n in zip(pieces, used, counts, strict=True)
    ]
    index = builder.constant(targets, "int")
    return builder.segment_sum(builder.concat(*products, axis=0), index, count=places.shape[1])
