"""Work out each layer's shapes and padding, and refuse a model whose shapes do not fit."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

from crosstrain.errors import CrosstrainError
from crosstrain.models import nodes
from crosstrain.models.names import NamedLayer
from crosstrain.models.nodes import Node, Pads, Shape
from crosstrain.study import layers as spec


def describe_shape(shape: Shape) -> str:
    return "×".join(map(str, shape))


@dataclass(frozen=True)
class ShapeSolver:
    classes: int
    frozen: frozenset[str]
    place: str
    """The model's, in the study."""

    def solve(self, layers: Iterable[NamedLayer], shape: Shape) -> tuple[Node, ...]:
        solved: list[Node] = []
        for layer in layers:
            if isinstance(layer.options, spec.ResNetOptions):
                if layer.options.pretrained and shape[2:] != (3,):
                    self._refuse(layer, shape, "pretrained weights need images with 3 channels")
                solved += self.solve(layer.layers, shape)
            else:
                solved.append(self._node(layer, shape))
            shape = solved[-1].out_shape
        return tuple(solved)

    def _node(self, layer: NamedLayer, in_shape: Shape) -> Node:
        given: dict[str, Any] = {
            "name": layer.name,
            "in_shape": in_shape,
            "frozen": layer.name in self.frozen,
        }
        options = layer.options
        if isinstance(options, spec.WeightedOptions):
            given |= {"bias": options.bias, "l2": options.l2, "init": options.init}
        if layer.kind in ("conv", "max_pool", "avg_pool", "global_avg_pool") and len(in_shape) != 3:
            self._refuse(layer, in_shape, "it needs an image, and this is a flat vector")
        match options:
            case spec.ConvOptions():
                window, area = self._window(layer, in_shape, options.kernel, options.stride)
                groups = self._groups(layer, in_shape, options)
                return nodes.Conv(
                    **given, **window, out_shape=(*area, options.filters), groups=groups
                )
            case spec.PoolOptions():
                stride = options.stride or options.size
                window, area = self._window(layer, in_shape, options.size, stride)
                if max(window["pads"]) >= options.size:
                    self._refuse(layer, in_shape, "its padding must be smaller than its size")
                pool = nodes.MaxPool if layer.kind == "max_pool" else nodes.AvgPool
                return pool(**given, **window, out_shape=(*area, in_shape[2]))
            case spec.DenseOptions():
                if len(in_shape) != 1:
                    self._refuse(layer, in_shape, "put flatten or global_avg_pool before it")
                units = self.classes if options.units == "classes" else options.units
                return nodes.Dense(**given, out_shape=(units,))
            case spec.BatchNormOptions():
                # Fused kernels take epsilon as a float32, even when they compute in float64.
                (epsilon,) = struct.unpack("f", struct.pack("f", min(options.epsilon, 1e38)))
                momentum = options.momentum
                return nodes.BatchNorm(
                    **given, out_shape=in_shape, momentum=momentum, epsilon=epsilon
                )
            case spec.DropoutOptions():
                return nodes.Dropout(**given, out_shape=in_shape, rate=options.rate)
            case spec.ResidualOptions():
                main, shortcut = (
                    self.solve(layer.layers, in_shape),
                    self.solve(layer.shortcut, in_shape),
                )
                out_shape, beside = (
                    part[-1].out_shape if part else in_shape for part in (main, shortcut)
                )
                if out_shape != beside:
                    shapes = (
                        f"{describe_shape(out_shape)} and its shortcut {describe_shape(beside)}"
                    )
                    self._refuse(
                        layer, in_shape, f"its layers give {shapes}, which cannot be added"
                    )
                return nodes.Residual(**given, out_shape=out_shape, layers=main, shortcut=shortcut)
        if layer.kind == "flatten":
            return nodes.Flatten(**given, out_shape=(prod(in_shape),))
        if layer.kind == "global_avg_pool":
            return nodes.GlobalAvgPool(**given, out_shape=in_shape[2:])
        return {"relu": nodes.Relu, "relu6": nodes.Relu6}[layer.kind](**given, out_shape=in_shape)

    def _window(
        self, layer: NamedLayer, in_shape: Shape, size: int, stride: int
    ) -> tuple[dict[str, Any], Shape]:
        assert isinstance(layer.options, spec.ConvOptions | spec.PoolOptions)
        padding = layer.options.padding
        pads: list[int] = []
        area = []
        for length in in_shape[:2]:
            if padding == "same":
                total = max((-(-length // stride) - 1) * stride + size - length, 0)
            else:
                total = 0 if padding == "valid" else 2 * padding
            if length + total < size:
                self._refuse(
                    layer,
                    in_shape,
                    f"its {size}×{size} window does not fit; use a smaller one, padding: same, or "
                    "fewer strides before it",
                )
            pads += [total // 2, total - total // 2]
            area.append((length + total - size) // stride + 1)
        window = {"size": size, "stride": stride, "pads": Pads(*pads), "same": padding == "same"}
        return window, tuple(area)

    def _groups(self, layer: NamedLayer, in_shape: Shape, options: spec.ConvOptions) -> int:
        groups = in_shape[2] if options.groups == "depthwise" else options.groups
        if in_shape[2] % groups or options.filters % groups:
            counts = f"{in_shape[2]} channels and its {options.filters} filters"
            self._refuse(layer, in_shape, f"{groups} groups must divide both the {counts}")
        return groups

    def _refuse(self, layer: NamedLayer, in_shape: Shape, cause: str) -> NoReturn:
        raise CrosstrainError(
            f"{self.place}.{layer.place}: {layer.name} gets the shape {describe_shape(in_shape)}: "
            + cause
        )
