"""Choose the convolutions that are quicker as matrix products on a CPU, and rewrite them.

They then work in the layout `SLABS`, where each place holds one slab of examples and channels.
Max-pools can take that layout too, so that the transpositions round them cancel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import order_of
from crosstrain.graph.rewrites import fourier, products
from crosstrain.graph.rewrites.layouts import IN_ANY_LAYOUT
from crosstrain.graph.rewrites.windows import NOWHERE, Window

Method = Literal["fourier", "taps", "thin", "pointwise", "shifts", "pools"]
DESCRIPTIONS: dict[Method, str] = {
    "fourier": "convolutions as products in the Fourier domain",
    "taps": "taps on padding skipped in small maps",
    "thin": "the first convolution as one product",
    "pointwise": "1×1 convolutions as plain products",
    "shifts": "depthwise convolutions as sums of shifted maps",
    "pools": "max-pools in the layout of those products",
}
SLABS = "HWNC"
_MOST_TAP_VALUES = 2**23
"""Each tap holds a copy of what it sees and of what it gives."""
_FORMS = {
    "fourier": products.by_fourier,
    "taps": products.by_taps,
    "thin": products.by_patches,
    "pointwise": products.by_pixels,
    "shifts": products.by_shifts,
}


@dataclass(frozen=True)
class Choices:
    """Choices made by counting the work, never by timing, so that a rerun keeps its bits."""

    methods: tuple[Method, ...] = ()
    """The methods that are quicker in the framework."""
    least_saving: float = 1.05
    """The quicker the framework's own kernel is, the more the Fourier domain must promise."""
    least_saving_over_taps: float = 1.05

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


def as_products(graph: Graph, choices: Choices, examples: int) -> tuple[Graph, list[Method]]:
    """Return the rewritten graph and the methods used. `examples` is the size of a shard."""
    learning, used, in_slabs = graph.reached_from(graph.trainable), set[Method](), set[str]()

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        inputs, follows = [names[v] for v in node.inputs], not in_slabs.isdisjoint(node.inputs[:1])
        if follows and node.op in IN_ANY_LAYOUT:
            in_slabs.add(node.outputs[0])
        if follows and node.op == "max_pool" and "pools" in choices.methods:
            used.add("pools")
            in_slabs.add(node.outputs[0])
            return _pool(builder, node, inputs[0])
        window = Window.of(graph, node) if node.op == "conv2d" else None
        if window and (method := choices.method_for(window, examples, node.inputs[0] in learning)):
            used.add(method)
            in_slabs.add(node.outputs[0])
            return _convolve(builder, node, window, method, *inputs)
        return None

    return rewritten(graph, rule), [method for method in DESCRIPTIONS if method in used]


def _convolve(
    builder: Builder, node: Node, window: Window, method: Method, x: str, kernel: str, *bias: str
) -> str:
    x = builder.transpose(x, order=order_of(layout := node.attributes["layout"], SLABS))
    kernel = builder.transpose(kernel, order=order_of(node.attributes["kernel_layout"], "HWIO"))
    # The forms go by columns. Rows must come first here, since they decide a pool's ties.
    y = _FORMS[method](builder, window.turned, x, kernel)
    y = builder.shaped(y, *window.out_shape[:2], None, window.out_shape[2])
    y = builder.transpose(y, order=order_of(SLABS, layout))
    return builder.bias_add(y, *bias, axis=layout.index("C")) if bias else y


def _pool(builder: Builder, node: Node, x: str) -> str:
    """To a pool, the slabs are the channels of one image."""
    x = builder.transpose(x, order=order_of(layout := node.attributes["layout"], SLABS))
    height, width, examples, channels = builder.shape(x)
    x = builder.shaped(x, 1, height, width, None)
    y = builder.max_pool(x, **node.attributes | {"layout": "NHWC"})
    y = builder.reshape(y, shape=(*builder.shape(y)[1:3], examples, channels))
    return builder.transpose(y, order=order_of(SLABS, layout))
