"""What a layer is, and what it builds its part of a graph with."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NoReturn

from pydantic import Field

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import Init, Parameter, Scope
from crosstrain.graph.operations import Shape, describe_shape
from crosstrain.sections import Section

LAYOUT = "NHWC"
"""Layers take and give images in this layout."""
NO_CLASSES = "`classes` has no value, since the dataset has no label of classes; give a number"
Importer = Callable[[Any, "LayerBuilder", str], str]
"""A function that builds an imported layer, in a process that has the layer's framework."""


class Layer(Section):
    """A subclass with a `kind`, in any module of layers/, is a layer that studies can name."""

    kind: ClassVar[str]
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Defaults to `<kind><n>`."""

    def build(self, builder: "LayerBuilder", x: str) -> str:
        raise NotImplementedError

    def branches(self, name: str) -> dict[str, Iterable["Layer"]]:
        """The layers inside this one, by their option's name."""
        return {}

    @classmethod
    def default_name(cls, unnamed: Counter[str]) -> str:
        """Name the next unnamed layer of this kind, and count it in `unnamed`."""
        unnamed[cls.kind] += 1
        return f"{cls.kind}{unnamed[cls.kind]}"


@dataclass(frozen=True)
class NamedLayer:
    name: str
    layer: Layer
    place: str
    """Where the study has it, such as `layers[3]`."""
    branches: dict[str, tuple["NamedLayer", ...]]


def walk(layers: Iterable[NamedLayer]) -> Iterator[NamedLayer]:
    for each in layers:
        yield each
        for branch in each.branches.values():
            yield from walk(branch)


class LayerBuilder(Builder):
    def __init__(
        self,
        outputs: int,
        frozen: frozenset[str],
        place: str,
        importer: Importer | None = None,
        is_padded: bool = False,
    ) -> None:
        """`outputs` is how many values the objective needs, and `place` is the model's."""
        super().__init__()
        self.outputs, self._frozen, self._place = outputs, frozen, place
        self.importer, self.is_padded = importer, is_padded
        self.further_outputs: dict[str, str] = {}
        """What imports give besides the value that goes on: a loss, metrics and a penalty."""
        self._open: list[tuple[NamedLayer, Shape]] = []

    @property
    def is_frozen(self) -> bool:
        return self.layer in self._frozen

    @property
    def classes(self) -> int:
        if not self.outputs:
            self.refuse(NO_CLASSES)
        return self.outputs

    @property
    def place(self) -> str:
        """Say where the study has the layer that is being built."""
        return f"{self._place}.{self._open[-1][0].place}"

    def chain(self, layers: Iterable[NamedLayer], x: str) -> str:
        outer, scope = self.layer, self.scope
        for each in layers:
            self._open.append((each, self.shape(x)))
            self.layer = each.name
            self.scope = Scope((*scope.modules, (each.name, each.layer.kind)), self.place)
            x = each.layer.build(self, x)
            self._open.pop()
        self.layer, self.scope = outer, scope
        return x

    def branch(self, option: str, x: str) -> str:
        return self.chain(self._open[-1][0].branches[option], x)

    def parameter(
        self,
        role: str,
        shape: Shape,
        kind: Literal["weight", "bias", "scale", "statistic"],
        init: Init | float,
        l2: float = 0.0,
    ) -> str:
        init = init if isinstance(init, Init) else Init("constant", init)
        trainable = kind != "statistic" and not self.is_frozen
        name = f"{self.layer}.{role}"
        return self.declare(Parameter(name, shape, kind, init, self.layer, trainable, l2))

    def image_shape(self, x: str) -> Shape:
        """Height, width and channels."""
        if len(self.shape(x)) != len(LAYOUT):
            other = "a flat vector" if len(self.shape(x)) == 2 else "a sequence of tokens"
            self.refuse(f"it needs an image, and this is {other}")
        return self.shape(x)[1:]

    def refuse(self, cause: str) -> NoReturn:
        layer, shape = self._open[-1]
        raise CrosstrainError(
            f"{self.place}: {layer.name} gets the shape {describe_shape(shape)}: " + cause
        )


def as_float32(value: float) -> float:
    """Kernels take a constant such as epsilon as a float32, even when they compute in float64."""
    return struct.unpack("f", struct.pack("f", max(-1e38, min(value, 1e38))))[0]
