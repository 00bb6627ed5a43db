"""Choose the convolutions that are quicker as matrix products on a CPU, and rewrite them.

They then work in the layout `SLABS`, where each place holds one slab of examples and channels.
Pools can take that layout too, so that the transpositions round them cancel.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import DType, order_of
from crosstrain.graph.rewrites import fourier, pools, products
from crosstrain.graph.rewrites.layouts import IN_ANY_LAYOUT, SLABS
from crosstrain.graph.rewrites.windows import NOWHERE, Window

Method = Literal["fourier", "taps", "thin", "pointwise", "shifts", "patches", "pools"]
DESCRIPTIONS: dict[Method, str] = {
    "fourier": "convolutions as products in the Fourier domain",
    "taps": "taps on padding skipped in small maps",
    "thin": "the first convolution as one product",
    "pointwise": "1×1 convolutions as plain products",
    "shifts": "depthwise convolutions as sums of shifted maps",
    "patches": "convolutions as products of gathered patches",
    "pools": "pools in the layout of those products",
}
DIRECT: tuple[Method, ...] = "pointwise", "shifts", "patches", "pools"
"""The methods that do no work on the kernel, and so suit a single example too."""
_MOST_TAP_VALUES = 2**23
"""Each tap holds a copy of what it sees and of what it gives."""
_FORMS = {
    "fourier": products.by_fourier,
    "taps": products.by_taps,
    "thin": products.by_planes,
    "pointwise": products.by_pixels,
    "shifts": products.by_shifts,
    "patches": products.by_patches,
}
_OF_PARTIAL_SUMS = ("fourier", "taps", "shifts")
"""These would round many times on the way in 16 bits, so they add up in float32."""


@dataclass(frozen=True)
class Choices:
    """Choices made by counting the work, never by timing, so that a rerun keeps its bits."""

    methods: tuple[Method, ...] = ()
    """The methods that are quicker in the framework."""
    least_saving: float = 1.05
    """The quicker the framework's own kernel is, the more the Fourier domain must promise."""
    least_saving_over_taps: float = 1.05
    most_patches: float = math.inf
    """On a map with more places, the framework's own kernel is quicker."""
    has_slab_kernels: bool = False
    """Whether the backend has operations of its own for `fourier`, `shifts` and `patches`."""

    def method_for(self, window: Window, examples: int, passes_back: bool) -> Method | None:
        suiting = self._suiting(window, examples, passes_back)
        return next((method for method in suiting if method in self.methods), None)

    def _suiting(self, window: Window, examples: int, passes_back: bool) -> Iterator[Method]:
        """Yield the suitable methods, the best first."""
        inputs, filters = window.in_shape[-1], window.out_shape[-1]
        if window.groups > 1:
            if window.groups == inputs == filters:
                yield "shifts"
            return
        if window.size == 1 and not any(window.pads):
            yield "pointwise"
            return
        # The patches are kept for the gradient, so they must not be much larger than the output.
        if inputs < 8 and window.size**2 * inputs <= 2 * max(filters, 32) and not passes_back:
            yield "thin"
        inside = window.sources() != NOWHERE
        # Moving each tap's result about costs as much as 32 more input channels would.
        by_taps = inside.mean() * (1 + 32 / inputs)
        saving = fourier.saving(window, examples)
        if saving > self.least_saving and saving * by_taps > self.least_saving_over_taps:
            yield "fourier"
        if 0 < by_taps < 0.9 and inside.sum() * examples * (inputs + filters) <= _MOST_TAP_VALUES:
            yield "taps"
        if len(inside) <= self.most_patches:
            yield "patches"


def as_products(
    graph: Graph, choices: Choices, examples: int, narrow: DType | None = None
) -> tuple[Graph, list[Method]]:
    """Return the rewritten graph and the methods used.

    `examples` is the size of a shard, and `narrow` the type of a mixed precision.
    """
    learning, used, in_slabs = graph.reached_from(graph.trainable), set[Method](), set[str]()
    thin: dict[str, tuple[Window, str, str]] = {}

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        follows = not in_slabs.isdisjoint(node.inputs[:1])
        if follows and node.op in (*IN_ANY_LAYOUT, "concat"):
            in_slabs.add(node.outputs[0])
        if follows and "pools" in choices.methods and (y := pool(builder, node, names)):
            used.add("pools")
            in_slabs.update(node.outputs if node.op != "global_avg_pool" else ())
            return y
        if not (window := Window.of(graph, node) if node.op == "conv2d" else None):
            return None
        learns = node.inputs[0] in learning
        if not (method := choices.method_for(window, examples * _per_example(graph, node), learns)):
            return None
        used.add(method)
        in_slabs.add(node.outputs[0])
        x, kernel = _operands(builder, node, names)
        if method == "thin" and len(node.inputs) == 2:
            thin[node.outputs[0]] = window, x, kernel
        if choices.has_slab_kernels and method in ("shifts", "patches"):
            layouts = {"layout": SLABS, "kernel_layout": "HWIO"}
            y = builder.conv2d(x, kernel, **node.attributes | layouts)
        elif choices.has_slab_kernels and method == "fourier":
            planes = builder.kernel_planes(kernel, window=window.turned)
            y = builder.convolve_planes(x, kernel, planes, window=window.turned)
        else:
            y = _convolve(builder, window, method, x, kernel, narrow)
        y = builder.transpose(y, order=order_of(SLABS, layout := node.attributes["layout"]))
        if len(node.inputs) == 2:
            return y
        return builder.bias_add(y, names[node.inputs[2]], axis=layout.index("C"))

    def pool(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node.op not in ("max_pool", "avg_pool", "global_avg_pool"):
            return None
        x = builder.transpose(names[node.inputs[0]], order=order_of(_layout(node), SLABS))
        if not choices.has_slab_kernels:
            y = pools.as_one_image(builder, node, x) if node.op == "max_pool" else None
        elif node.op == "global_avg_pool":
            return pools.mean_by_product(builder, x)
        elif not (window := Window.of(graph, node)):
            return None
        elif node.op == "avg_pool":
            y = pools.average_by_products(builder, window, x)
        elif node.inputs[0] in thin:
            # It gives its places in the order that the pool wants, at no cost.
            (own, source, kernel), form = thin[node.inputs[0]], pools.Comparisons(window)
            y = products.by_planes(builder, own.turned, source, kernel, form.order)
            y = form.pool_ordered(builder, y)
        else:
            y = pools.Comparisons(window).pool(builder, x)
        return y and builder.transpose(y, order=order_of(SLABS, _layout(node)))

    return rewritten(graph, rule), [method for method in DESCRIPTIONS if method in used]


def _layout(node: Node) -> str:
    return node.attributes["layout"]


def _per_example(graph: Graph, node: Node) -> int:
    """An example may hold several maps, such as the slices of a volume."""
    return max(1, -graph.types[node.inputs[0]].shape[_layout(node).index("N")])


def _operands(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, str]:
    x, kernel = (names[value] for value in node.inputs[:2])
    return (
        builder.transpose(x, order=order_of(_layout(node), SLABS)),
        builder.transpose(kernel, order=order_of(node.attributes["kernel_layout"], "HWIO")),
    )


def _convolve(
    builder: Builder, window: Window, method: Method, x: str, kernel: str, narrow: DType | None
) -> str:
    tags = builder.tags
    is_widened = narrow and method in _OF_PARTIAL_SUMS and "float32" not in tags
    if is_widened:
        # Factors and result are rounded as a 16-bit kernel's are.
        x, kernel = (
            builder.cast(builder.cast(e, dtype=narrow), dtype="float") for e in (x, kernel)
        )
        builder.tags = (*tags, "float32")
    # The forms go by columns. Rows must come first here, since they decide a pool's ties.
    y = _FORMS[method](builder, window.turned, x, kernel)
    y = builder.shaped(y, *window.out_shape[:2], None, window.out_shape[2])
    builder.tags = tags
    return builder.cast(y, dtype=narrow) if is_widened else y
