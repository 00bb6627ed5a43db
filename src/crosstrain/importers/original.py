"""A user's model in its own framework, which each framework's `importer.py` subclasses."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.graph import OUTPUTS, OWN_LOSS, PENALTY, Normalisation
from crosstrain.graph.operations import Shape
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import calling
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.modules import Generators
from crosstrain.importers.proof.gradients import GradientWatch
from crosstrain.importers.tracer import Tracer
from crosstrain.importers.user_code import ModelFailed
from crosstrain.models.layers.imported import Imported
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

INPUT = "<input>"
_LARGEST_COUNT = 2**24
"""A float32 holds every integer up to this."""


@dataclass(frozen=True)
class Loading:
    """What loading a pretrained model found out about it."""

    normalisation: Normalisation | None = None
    """How the model expects its images to be scaled."""
    notes: tuple[str, ...] = ()
    """What the user must be told. A model is loaded many times, so only the import says them."""
    labels: tuple[str, ...] = ()
    """The names of the head's rows, where those are not the dataset's classes in their order."""
    must_train: dict[str, str] = field(default_factory=dict)
    """Tensors that replace trained ones, each with the reason. Untrained, they score nothing."""


class Tensor(NamedTuple):
    value: np.ndarray
    module: str
    trainable: bool
    is_statistic: bool = False
    l2: float = 0.0


@dataclass
class Pass:
    """What one forward and backward pass gave, under the model's own names."""

    outputs: Tensors
    """The model's outputs and its figures, under their labels in a graph."""
    modules: Tensors
    gradients: Tensors
    """The input's gradient is under INPUT."""
    statistics: Tensors = field(default_factory=dict)
    """The tensors that the pass changed."""


@dataclass
class Draws:
    """Hands the original, call by call, the draws that its graph makes from the same keys."""

    name: str
    keys: np.ndarray
    batch_axes: Sequence[int | None]
    training: bool = True
    count: int = field(default=0, init=False)

    @classmethod
    def in_evaluation(cls, name: str, count: int, batch_axes: Sequence[int | None]) -> "Draws":
        return cls(name, np.stack([np.arange(count)] * 2, 1), batch_axes, training=False)

    def __call__(self, shape: Shape) -> np.ndarray:
        number, self.count = self.count, self.count + 1
        axis = self.batch_axes[number] if number < len(self.batch_axes) else 0
        keys, axis = (self.keys.max(0, keepdims=True), 0) if axis is None else (self.keys, axis)
        index = np.arange(-(-math.prod(shape) // len(keys)))
        drawn = draws.draws(keys[:, :1], keys[:, 1:], index, f"{self.name}/{number}")
        moved = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
        return np.moveaxis(np.resize(drawn, moved), 0, axis) if shape else drawn[0, 0]

    def uniform(self, shape: Iterable[int], low: float, high: float) -> np.ndarray:
        return draws.as_uniform(self(tuple(map(int, shape)))) * (high - low) + low

    def normal(self, shape: Iterable[int]) -> np.ndarray:
        lengths = tuple(map(int, shape))
        return draws.as_normal(self(lengths), self(lengths), lambda op, x: getattr(np, op)(x))


class PassInputs(NamedTuple):
    xs: Sequence[np.ndarray]
    draw: Draws
    cotangents: Tensors | None = None
    """With cotangents the pass goes backward too, as far as the input if `to_input`."""
    to_input: bool = False

    @property
    def training(self) -> bool:
        return self.draw.training


class Original(ABC):
    """A model that the user's code has just made. Nothing here copies it."""

    is_traced_in_float64 = True
    loading = Loading()
    """What a pretrained model expects. Finding that out may call the model."""
    scratch: Collection[str] = ()
    """The buffers that each pass replaces, which are state for purity to judge, and no weights."""
    counters: Collection[str] = ()
    """The buffers of integers that a pass changes. The graph keeps them as floats."""
    generators: Generators
    as_tensor: Callable[[np.ndarray], Any]
    is_tensor: Callable[[object], bool]
    _may_widen, _has_widened = True, False

    def __init__(
        self,
        layer: Imported,
        args: dict[str, Any],
        input_spec: InputSpec,
        seed: int,
        exact: bool,
        dtype: str = "float32",
    ) -> None:
        self._input_spec, self._exact = input_spec, exact
        self._dtype = "float64" if exact else dtype
        self.gradients = GradientWatch(self.as_array)
        """The hooks and hand-written gradients that `run` has met."""
        self.model = self._make(layer, args, seed)
        called = {label: e.source for label, e in input_spec.figures.items() if e.source.call}
        self.functions = {label: self._function(each) for label, each in called.items()}
        """The user's loss and metrics, by their labels."""

    def _function(self, figure: Loss) -> calling.Function:
        function = calling.function_of(figure)
        if any(each.requires_grad for each in getattr(function, "parameters", tuple)()):
            raise CrosstrainError(
                f"{figure.call} has weights of its own, which would not be trained; make it a part "
                "of the model, and return the loss from that"
            )
        return function

    def results(
        self,
        xs: Sequence[Any],
        training: bool,
        functions: Mapping[str, calling.Function] | None = None,
    ) -> dict[str, Any]:
        """Call the model on its framework's tensors, and then its figures, or these `functions`."""
        returned, functions = self._forward(xs, training), functions or self.functions
        return calling.labelled(self._input_spec, xs, returned, functions, self.is_tensor)

    def outputs(self, xs: Sequence[Any]) -> dict[str, Any]:
        """Call the model alone, as in evaluation."""
        spec = replace(self._input_spec, figures={})
        return calling.labelled(spec, xs, self._forward(xs, False), {}, self.is_tensor)

    @abstractmethod
    def _forward(self, xs: Sequence[Any], training: bool) -> Any:
        """Call the model, which is already in that mode if its framework has modes."""

    @abstractmethod
    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        """Seed the framework and make the model, in float64 if exact, without calling it."""

    @abstractmethod
    def call(self, *xs: np.ndarray) -> None:
        """Call the model once in evaluation mode, as a model with lazy weights needs."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Copy the weights and statistics. Tied ones have the first name that the model gives."""

    @abstractmethod
    def variables(self) -> dict[str, Any]:
        """List the framework's own objects for the weights and the buffers of floats."""

    def stored(self) -> dict[str, Any]:
        """List the variables that `tensors` copies."""
        return {name: each for name, each in self.variables().items() if name not in self.scratch}

    def constants(self) -> Tensors:
        """List the arrays that a trace takes as they are, which every seed must then share."""
        return {}

    def find_counters(self, *xs: np.ndarray) -> Iterable[str]:
        """Take passes, which spoil the model, to find its `counters`."""
        return ()

    def unread_counters(self) -> dict[str, list[Any]]:
        """List, by attribute, the counters that the framework's layers keep and never read."""
        return {}

    @abstractmethod
    def as_array(self, value: object) -> np.ndarray | None:
        """Give the values of one of the framework's tensors, or None for any other object."""

    @abstractmethod
    def assign(self, tensor: Any, value: np.ndarray) -> None: ...

    def generator_state(self, value: object) -> object:
        """Give the state of one of the framework's generators, or None for any other object."""
        return None

    def overridden_methods(self) -> Iterable[Callable[..., Any]]:
        """List the model's own versions of the methods by which its framework would train it."""
        return ()

    @abstractmethod
    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        """Return what `results` would, as the tracer's values. A refusal may leave nothing."""

    @abstractmethod
    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        """List the operations that inputs of these shapes would take, without computing them."""

    def run(self, tensors: Tensors, given: PassInputs) -> Pass:
        """Load the tensors and run the model in float64."""
        try:
            done = self._run(tensors, given)
        except ModelFailed:
            if not (self._has_widened and self._may_widen):
                raise
            # Its float32 section has tensors of its own, which do not mix with float64.
            self._may_widen = False
            return self.run(tensors, given._replace(draw=replace(given.draw)))
        after = ((name, self.as_array(each)) for name, each in self._held(tensors).items())
        done = replace(done, statistics=changed(tensors, after))
        for name in done.statistics.keys() & self.counters:
            if np.abs(done.statistics[name]).max() > _LARGEST_COUNT:
                raise ModelFailed(f"{name} has passed {_LARGEST_COUNT:,}, so it cannot be kept")
        return done

    def widens(self, is_float32: bool) -> bool:
        """Say whether a cast is to stay in float64, since its rounding would pass for a fault."""
        self._has_widened |= is_float32
        return is_float32 and self._may_widen

    @abstractmethod
    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        """Set the mode before loading the tensors, since a model's own `train` may change them."""

    def _held(self, names: Collection[str]) -> dict[str, Any]:
        return {name: each for name, each in self.variables().items() if name in names}

    def _load(self, tensors: Tensors) -> None:
        for name, each in self._held(tensors).items():
            self.assign(each, tensors[name])

    def _tensors_of(self, xs: Sequence[np.ndarray]) -> list[Any]:
        return [self.as_tensor(x.astype(self._dtype) if x.dtype.kind == "f" else x) for x in xs]

    @abstractmethod
    def save(self, tensors: Tensors, stem: Path) -> None:
        """Write the model's weights with these in place of its own, as its framework loads them."""


def changed(before: Tensors, after: Iterable[tuple[str, Any]]) -> Tensors:
    return {
        name: value.copy()
        for name, value in after
        if name in before and not np.array_equal(value, before[name], equal_nan=True)
    }


def overrides(model: object, base: type, names: Iterable[str]) -> list[Callable[..., Any]]:
    """List the model's own functions that stand in place of these methods of `base`."""
    own = ((name, inspect.getattr_static(model, name, None)) for name in names)
    found = (each for name, each in own if each is not inspect.getattr_static(base, name, None))
    return [getattr(each, "fget", each) for each in found if each]


def differentiated(labels: Collection[str]) -> list[str]:
    """List the outputs whose gradients a run takes."""
    return [OWN_LOSS if OWN_LOSS in labels else OUTPUTS, PENALTY]
