"""What a comparison found. docs/diff.md describes each field."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from pydantic import Field, computed_field

from crosstrain.diff.tracing.tape import Module, Step, Tape
from crosstrain.results.records import Record, Stored

Stage = Literal["forward", "gradient", "statistics", "dropout", "weights", "structure"]
Verdict = Literal["same", "different", "undecided"]
UNKNOWN = "the cause is not known"
LAST = (math.inf, 0)


class Place(NamedTuple):
    module: Module
    line: str = ""

    @classmethod
    def of(cls, tape: Tape, step: Step) -> "Place":
        return cls(tape.modules[step.module], step.line)


class Difference(Record):
    a: str
    b: str
    stage: Stage
    error: float
    """The relative error there. It is 1 where one side has nothing to compare."""
    cause: str
    line_a: str = ""
    line_b: str = ""
    path_a: str = ""
    path_b: str = ""
    position: tuple[float, int] = Field(LAST, exclude=True)
    explains_tensors: bool = Field(False, exclude=True)
    """Whether it also accounts for the unmatched tensors of its layers."""

    @classmethod
    def at(
        cls,
        a: Place,
        b: Place,
        stage: Stage,
        cause: str,
        error: float = 1.0,
        position: tuple[float, int] = LAST,
    ) -> Self:
        return cls(
            a=a.module.name,
            b=b.module.name,
            stage=stage,
            error=error if math.isfinite(error) else 1.0,
            cause=cause,
            line_a=a.line or a.module.line,
            line_b=b.line or b.module.line,
            path_a=a.module.path,
            path_b=b.module.path,
            position=position,
        )


class LayerError(Record):
    """One point of the page's plot."""

    a: str
    b: str
    quantity: str
    """`evaluation` or `training` for an output, or `gradient`."""
    error: float
    tolerance: float


class SideSummary(Record):
    source: str
    framework: str
    version: str
    dtype: str
    device: str
    compiled: bool
    python: str
    tensors: int

    def __str__(self) -> str:
        settings = [f"{self.framework} {self.version}", self.dtype, self.device]
        return f"{self.source} ({', '.join([*settings, *(['compiled'] if self.compiled else [])])})"


class Findings(Stored):
    side_a: SideSummary
    side_b: SideSummary
    differences: tuple[Difference, ...]
    warnings: tuple[Difference, ...]
    not_compared: tuple[str, ...]
    unmatched_a: tuple[str, ...]
    unmatched_b: tuple[str, ...]
    notes: tuple[str, ...]
    layers: tuple[LayerError, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        return "different" if self.differences else "undecided" if self.not_compared else "same"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def same(self) -> bool:
        return self.verdict == "same"


@dataclass
class Draft:
    """The findings so far."""

    differences: list[Difference] = field(default_factory=list)
    warnings: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)

    def add(self, found: Iterable[Difference], as_warnings: bool = False) -> None:
        """Leave out what an earlier pass, or an earlier call of the layer, has shown."""
        known = self.warnings if as_warnings else self.differences
        seen = set(map(_identity, known))
        for each in found:
            if _identity(each) not in seen:
                seen.add(_identity(each))
                known.append(each)

    def leave_out(self, what: str) -> None:
        if what not in self.not_compared:
            self.not_compared.append(what)

    def finished(
        self, sides: tuple[SideSummary, SideSummary], unmatched: list[list[str]], strict: bool
    ) -> Findings:
        differences = [*self.differences, *self.warnings] if strict else self.differences
        return Findings(
            side_a=sides[0],
            side_b=sides[1],
            differences=tuple(sorted(differences, key=lambda each: each.position)),
            warnings=() if strict else tuple(self.warnings),
            not_compared=tuple(self.not_compared),
            unmatched_a=tuple(unmatched[0]),
            unmatched_b=tuple(unmatched[1]),
            notes=tuple(self.notes),
            layers=tuple(self.layers),
        )


def _identity(each: Difference) -> tuple[str, ...]:
    return (
        each.path_a,
        each.path_b,
        each.stage,
        each.line_b if UNKNOWN in each.cause else each.cause,
    )


def number(value: float) -> str:
    """Write a number as people type it: 1e-5, 0.125."""
    if value and abs(value) <= 1e-3:
        digits, _, exponent = f"{value:.3e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.5g}"


def contrast(subject: str, a: object, b: object) -> str:
    a, b = (number(each) if isinstance(each, float) else each for each in (a, b))
    return f"{subject} is {a} in A and {b} in B"


def dimensions(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "one number"
