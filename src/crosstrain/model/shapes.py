"""Work out each layer's shapes and padding, and refuse a model whose shapes do not fit."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

from crosstrain.errors import CrosstrainError
from crosstrain.model import nodes
from crosstrain.model.names import NamedLayer
from crosstrain.model.nodes import Node, Pads, Shape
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
            shape = solved[-1].gives
        return tuple(solved)

    def _node(self, layer: NamedLayer, takes: Shape) -> Node:
        given: dict[str, Any] = {
            "name": layer.name,
            "takes": takes,
            "frozen": layer.name in self.frozen,
        }
        options = layer.options
        if isinstance(options, spec.WeightedOptions):
            given |= {"bias": options.bias, "l2": options.l2, "init": options.init}
        if layer.kind in ("conv", "max_pool", "avg_pool", "global_avg_pool") and len(takes) != 3:
            self._refuse(layer, takes, "it needs an image, and this is a flat vector")
        match options:
            case spec.ConvOptions():
                window, area = self._window(layer, takes, options.kernel, options.stride)
                groups = self._groups(layer, takes, options)
                return nodes.Conv(**given, **window, gives=(*area, options.filters), groups=groups)
            case spec.PoolOptions():
                stride = options.stride or options.size
                window, area = self._window(layer, takes, options.size, stride)
                if max(window["pads"]) >= options.size:
                    self._refuse(layer, takes, "its padding must be smaller than its size")
                pool = nodes.MaxPool if layer.kind == "max_pool" else nodes.AvgPool
                return pool(**given, **window, gives=(*area, takes[2]))
            case spec.DenseOptions():
                if len(takes) != 1:
                    self._refuse(layer, takes, "put flatten or global_avg_pool before it")
                units = self.classes if options.units == "classes" else options.units
                return nodes.Dense(**given, gives=(units,))
            case spec.BatchNormOptions():
                # Fused kernels take epsilon as a float32, even when they compute in float64.
                (epsilon,) = struct.unpack("f", struct.pack("f", min(options.epsilon, 1e38)))
                momentum = options.momentum
                return nodes.BatchNorm(**given, gives=takes, momentum=momentum, epsilon=epsilon)
            case spec.DropoutOptions():
                return nodes.Dropout(**given, gives=takes, rate=options.rate)
            case spec.ResidualOptions():
                main, shortcut = self.solve(layer.layers, takes), self.solve(layer.shortcut, takes)
                gives, beside = (part[-1].gives if part else takes for part in (main, shortcut))
                if gives != beside:
                    shapes = f"{describe_shape(gives)} and its shortcut {describe_shape(beside)}"
                    self._refuse(layer, takes, f"its layers give {shapes}, which cannot be added")
                return nodes.Residual(**given, gives=gives, layers=main, shortcut=shortcut)
        if layer.kind == "flatten":
            return nodes.Flatten(**given, gives=(prod(takes),))
        if layer.kind == "global_avg_pool":
            return nodes.GlobalAvgPool(**given, gives=takes[2:])
        return {"relu": nodes.Relu, "relu6": nodes.Relu6}[layer.kind](**given, gives=takes)

    def _window(
        self, layer: NamedLayer, takes: Shape, size: int, stride: int
    ) -> tuple[dict[str, Any], Shape]:
        assert isinstance(layer.options, spec.ConvOptions | spec.PoolOptions)
        padding = layer.options.padding
        pads: list[int] = []
        area = []
        for length in takes[:2]:
            if padding == "same":
                total = max((-(-length // stride) - 1) * stride + size - length, 0)
            else:
                total = 0 if padding == "valid" else 2 * padding
            if length + total < size:
                self._refuse(
                    layer,
                    takes,
                    f"its {size}×{size} window does not fit; use a smaller one, padding: same, or "
                    "fewer strides before it",
                )
            pads += [total // 2, total - total // 2]
            area.append((length + total - size) // stride + 1)
        window = {"size": size, "stride": stride, "pads": Pads(*pads), "same": padding == "same"}
        return window, tuple(area)

    def _groups(self, layer: NamedLayer, takes: Shape, options: spec.ConvOptions) -> int:
        groups = takes[2] if options.groups == "depthwise" else options.groups
        if takes[2] % groups or options.filters % groups:
            counts = f"{takes[2]} channels and its {options.filters} filters"
            self._refuse(layer, takes, f"{groups} groups must divide both the {counts}")
        return groups

    def _refuse(self, layer: NamedLayer, takes: Shape, cause: str) -> NoReturn:
        raise CrosstrainError(
            f"{self.place}.{layer.place}: {layer.name} gets the shape {describe_shape(takes)}: "
            + cause
        )
