"""What porting asks of the model that it starts from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.factory import OriginalFactory
from crosstrain.importers.tracing import parameters_of
from crosstrain.importers.user_code import UNKNOWN_PLACE
from crosstrain.port.program import DType, Path, Program
from crosstrain.port.source.listener import Listener
from crosstrain.port.source.paths import paths_of
from crosstrain.port.weights import Tensors, Traits

Shapes = tuple[tuple[int, ...], ...]
"""The shape of each input, without the batch."""


@dataclass
class Results:
    """One pass of the source, in its own layouts."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    cotangents: Sequence[np.ndarray] = ()
    gradients: Tensors = field(default_factory=dict)
    rounding: float = 0.0
    """How far float32 moves the source's own outputs."""


class Source(ABC):
    name: str
    """Where it comes from, for the port's docstring."""
    kind: str
    framework: str = ""
    """The one whose layers' own starts are the likeliest."""
    channels_last: bool
    flat_kinds: Container[str]
    shapes: Shapes
    dtypes: Sequence[DType]
    batch: int = 0
    """The batch's size in its traces."""

    @abstractmethod
    def takes(self, shapes: Shapes) -> bool: ...

    @abstractmethod
    def trace(self, shapes: Shapes, training: bool, resizes: frozenset[str]) -> Program: ...

    # Watching a framework may spoil it for tracing, so these come after the last trace.

    @property
    @abstractmethod
    def traits(self) -> Mapping[str, Traits]: ...

    @property
    @abstractmethod
    def weights(self) -> Tensors: ...

    def is_compared(self, tensor: str) -> bool:
        """`diff` takes a buffer that the code alone decides for a part of the code."""
        return True

    @abstractmethod
    def fresh(self, seed: int) -> Tensors:
        """Give the tensors of a new model."""

    @abstractmethod
    def results(self, shapes: Shapes, count: int, training: bool, backward: bool) -> Results: ...


def listened(
    factory: OriginalFactory,
    name: str,
    training: bool,
    resizes: frozenset[str],
    wanted: Callable[[str], bool],
) -> tuple[Program, int, dict[str, Path]]:
    """Trace an original. Give its program, the batch's size, and the path of each tensor."""
    spec = factory.source.input_spec
    for may_cross in dict.fromkeys((bool(spec.figures), True)):
        original = factory.fresh(0, exact=factory.source.kind.is_traced_in_float64)
        path_of, tensors = paths_of(original)
        parameters = parameters_of(name, original.tensors())
        listener = Listener(name, spec, parameters, training, path_of, resizes)
        listener.may_cross = may_cross
        results: dict[str, Any] = original.trace(listener, *listener.arguments)
        if not listener.refusals:
            break
    else:
        raise CrosstrainError(listener.refusal())
    listener.enter("results", (), UNKNOWN_PLACE)
    ends = {
        k: x if isinstance(x, Symbol) else np.asarray(x) for k, x in results.items() if wanted(k)
    }
    if not ends:
        raise CrosstrainError("it returns no tensor")
    listener.note("return", {"xs": tuple(ends.values()), "labels": tuple(ends)}, ())
    program = Program(listener.inputs, listener.ops)
    program.prune()
    return program, listener.batch, {f"{name}.{own}": path for own, path in tensors.items()}
