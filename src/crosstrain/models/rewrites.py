"""Reorderings that leave a model's numbers as they are and make it cheaper. `tuned` uses them."""

from dataclasses import replace

from crosstrain.models.nodes import Bias, Conv, MaxPool, Node, Relu, Relu6, Residual


def pool_first(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Move each max-pool ahead of the ReLU and the bias before it.

    Both keep the order of a window's values, so the same element wins, and they then run on a
    fraction of the data.
    """
    done: list[Node] = []
    for node in nodes:
        if isinstance(node, Residual):
            node = replace(node, layers=pool_first(node.layers), shortcut=pool_first(node.shortcut))
        delayed: list[Node] = []
        if isinstance(node, MaxPool) and node.stride > 1:
            while done and isinstance(done[-1], Relu | Relu6):
                delayed.insert(
                    0, replace(done.pop(), in_shape=node.out_shape, out_shape=node.out_shape)
                )
            if done and isinstance(conv := done[-1], Conv) and conv.bias:
                done[-1] = replace(conv, bias=False)
                delayed.insert(
                    0, Bias(name=conv.name, in_shape=node.out_shape, out_shape=node.out_shape)
                )
        done += [node, *delayed]
    return tuple(done)
