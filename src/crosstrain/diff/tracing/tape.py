"""The steps of one forward pass, in terms that no framework owns."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Settings = dict[str, bool | int | float | str]
Role = Literal["matrix", "bias", "scale", "shift", "mean", "variance", "other"]
Kind = Literal[
    "product", "conv", "lookup", "norm", "pool", "resize", "pad", "softmax", "activation",
    "dropout", "draw", "view", "slice", "add", "subtract", "multiply", "divide", "other",
]  # fmt: skip


@dataclass(frozen=True)
class Module:
    path: str
    name: str
    """What the user calls it: the path, or a Keras layer's own name."""
    kind: str = ""
    line: str = ""
    """Where the user's code made it."""
    parent: int | None = None
    is_builtin: bool = False
    settings: Settings = field(default_factory=dict, compare=False)


class MatrixAxes(NamedTuple):
    outputs: Axes
    inputs: Axes
    taps: Axes = ()


@dataclass(frozen=True)
class Operand:
    """An argument of a step that comes from weights alone."""

    role: Role
    tensors: tuple[str, ...]
    shape: Shape
    layout: str | None = None
    """Names the stored element that each of its own comes from. None if they are mixed."""
    axes: MatrixAxes | None = None

    @property
    def key(self) -> str:
        return f"{self.layout} {self.axes}"


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides."""

    size: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]
    """Before and after each axis. For a transposed convolution, what is cropped."""
    is_same: bool = False
    fill: str = "zeros"


@dataclass
class Step:
    key: str
    """Finds the step again in another pass of the same model."""
    op: str
    kind: Kind
    module: int
    line: str
    inputs: list[int]
    outputs: list[int] = field(default_factory=list)
    weights: list[Operand] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    constants: list[float] = field(default_factory=list)
    has_table: bool = False
    """Whether it reads an array of constants, which were probably computed in float32."""
    input_axes: Axes = ()
    """The axes of its first input along which its weights lie."""
    output_axes: Axes = ()
    bias: int | None = None
    """The value of a bias that a product adds itself."""
    window: Window | None = None
    may_anchor: bool = True
    """Whether its output's rows are in an order that the other side can be expected to share."""
    factor: float = 1.0
    """What a dropout multiplied by, in place of a mask."""
    mark: str = ""
    """Says how it stops or changes the gradient."""
    rounding: float = 0.0
    """Its relative error against the same step in float64."""

    @property
    def matrix(self) -> Operand | None:
        return next((each for each in self.weights if each.role == "matrix"), None)


@dataclass
class Value:
    shape: Shape
    step: int | None = None
    moments: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Tape:
    training: bool
    modules: list[Module] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    branches: dict[str, list[bool]] = field(default_factory=dict)
    """The ways that each line went which branches on the data."""
    is_random: bool = False
    has_free_draws: bool = False
    """Whether it drew random numbers for which there is no stand-in, such as a shuffle."""

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for number, step in enumerate(self.steps):
            for value in step.inputs:
                found[value].append(number)
        return found

    @cached_property
    def calls(self) -> dict[str, list[int]]:
        """The steps that use each matrix."""
        found = defaultdict(list)
        for number, step in enumerate(self.steps):
            if step.matrix:
                found[step.matrix.key].append(number)
        return found

    def producer(self, value: int) -> Step | None:
        number = self.values[value].step
        return None if number is None else self.steps[number]

    def source(self, value: int) -> int:
        """Go back through the steps that only rearrange a value."""
        while (step := self.producer(value)) and step.kind == "view" and step.inputs:
            value = step.inputs[0]
        return value

    def unpadded_input(self, step: Step) -> int:
        """A pad before a window counts as that window's own padding."""
        before = self.producer(step.inputs[0])
        is_folded = step.window and before and before.kind == "pad" and before.inputs
        return before.inputs[0] if before and is_folded else step.inputs[0]

    def upstream(self, values: Iterable[int], stops: Callable[[int], bool]) -> list[int]:
        """List the steps that lead to `values`, back as far as the values that `stops` picks."""
        seen, steps, left = set[int](), set[int](), list(values)
        while left:
            if (value := left.pop()) not in seen:
                seen.add(value)
                if (number := self.values[value].step) is not None and not stops(value):
                    steps.add(number)
                    left += self.steps[number].inputs
        return sorted(steps)

    def downstream(self, values: Iterable[int], ends: Callable[[int], bool]) -> list[int]:
        """List the steps that follow from `values`, up to and with the steps that `ends` picks."""
        steps, left = set[int](), list(values)
        while left:
            for number in self.readers.get(left.pop(), ()):
                if number not in steps:
                    steps.add(number)
                    left += [] if ends(number) else self.steps[number].outputs
        return sorted(steps)

    def through_views(self, value: int) -> list[int]:
        """List the steps that compute with a value, or with a view of it."""
        found = self.downstream([value], lambda number: self.steps[number].kind != "view")
        return [number for number in found if self.steps[number].kind != "view"]

    def position(self, number: int) -> tuple[int, int]:
        """Place a step in a way that holds in both modes: by the matrices that came before it."""
        earlier = [n for n in range(number) if self.steps[n].matrix]
        return len(earlier), number - max(earlier, default=-1)
