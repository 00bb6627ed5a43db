"""Convolutions over three axes as convolutions over two, which have quicker forms."""

from collections.abc import Mapping

from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import order_of

DESCRIPTION = "3-D convolutions slice by slice"


def by_slices(graph: Graph) -> Graph:
    """Each slice becomes an example, whose channels are those of the slices that it sees."""
    chosen = {node for node in graph.of_op("conv3d") if node.attributes["groups"] == 1}

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node not in chosen:
            return None
        (x, kernel, *bias), options = (names[value] for value in node.inputs), node.attributes
        x = builder.transpose(x, order=order_of(options["layout"], "HWDNC"))
        kernel = builder.transpose(kernel, order=order_of(options["kernel_layout"], "HWDIO"))
        depth = graph.types[node.outputs[0]].shape[options["layout"].index("D")]
        (stride, *strides), (gap, *gaps) = options["strides"], options["dilations"]
        *area, taps, _, filters = builder.shape(kernel)
        if any(pads := options["pads"][:2]):
            x = builder.pad(x, widths=((0, 0), (0, 0), pads, (0, 0), (0, 0)))
        reach = (depth - 1) * stride + 1
        seen = [
            builder.slice(x, axis=2, start=tap * gap, stop=tap * gap + reach, step=stride)
            for tap in range(taps)
        ]
        x = builder.concat(*seen, axis=4) if taps > 1 else seen[0]
        height, width, _, examples, channels = builder.shape(x)
        x = builder.shaped(x, height, width, None, channels)
        y = builder.conv2d(
            builder.transpose(x, order=order_of("HWNC", "NHWC")),
            builder.shaped(kernel, *area, channels, filters),
            *bias,
            strides=tuple(strides),
            pads=options["pads"][2:],
            dilations=tuple(gaps),
            groups=1,
            layout="NHWC",
            kernel_layout="HWIO",
        )
        y = builder.transpose(y, order=order_of("NHWC", "HWNC"))
        y = builder.reshape(y, shape=(*builder.shape(y)[:2], depth, examples, filters))
        return builder.transpose(y, order=order_of("HWDNC", options["layout"]))

    return rewritten(graph, rule) if chosen else graph
