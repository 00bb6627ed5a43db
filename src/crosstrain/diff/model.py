"""A side's model, in its own process. Each framework's file in `frameworks/` subclasses it."""

import gc
import importlib
import platform
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.findings import SideSummary
from crosstrain.diff.sides import Side
from crosstrain.diff.tolerance import jitter, precision_of
from crosstrain.diff.tracing.call import leaves
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module, Settings
from crosstrain.diff.weights import Numbering, Weight, perturbed
from crosstrain.errors import CrosstrainError
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.modules import host_random_state
from crosstrain.importers.original import Original
from crosstrain.importers.user_code import ModelFailed, user_traceback
from crosstrain.models.weights import Tensors

Backward = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[np.ndarray | None]]
"""From outputs, their cotangents and the sources, to each source's gradient."""
_WEIGHT_NAME = re.compile(r"(running_|moving_)\w+$|(^|\.)(_mean|_variance|weight|bias)$")


@dataclass(frozen=True)
class Conventions:
    """What is known of a framework that differs from the others."""

    title: str
    channels_last: bool = False
    holds_penalties: bool = True
    statistics: tuple[str, ...] = ()
    """Its names for a batch norm's statistics, which elsewhere could be those of any buffer."""


class Model(ABC):
    conventions: ClassVar[Conventions]
    original_class: ClassVar[type[Original]]
    module_class: ClassVar[type]
    version: ClassVar[str]

    def __init__(
        self,
        side: Side,
        dtype: str,
        xs: Sequence[np.ndarray],
        is_weight: Callable[[np.ndarray], bool] = lambda _: False,
    ) -> None:
        """Make the model twice: as the user does, for its own weights, and then in `dtype`.

        `is_weight` says whether the other side has a weight with a buffer's values.
        """
        self.side, self.activations = side, dict[str, Settings]()
        self.layouts: dict[str, str | None] = {}
        self._xs = xs
        self.remake("float32", seed=0)
        self._load_own_file()
        tensors = self.original.tensors()
        self.own = {name: each.value for name, each in tensors.items()}
        buffers = [
            name
            for name, each in tensors.items()
            if each.is_statistic and not (_WEIGHT_NAME.search(name) and each.value.ndim == 1)
            if name.rpartition(".")[2] not in self.conventions.statistics
            if not is_weight(each.value)
        ]
        after = self._after_training(buffers)
        self.remake(dtype, seed=1)
        # A buffer that the code alone decides, such as a mask, is part of the code.
        for name, each in self.original.tensors().items() if buffers else ():
            is_kept = name in after and np.array_equal(after[name], self.own[name])
            if is_kept and np.allclose(each.value, self.own[name], 1e-2 if "16" in dtype else 0, 0):
                del self.own[name]
        self._load_own_file()
        self.variables = {n: x for n, x in self.original.variables().items() if n in self.own}
        self.numbering = Numbering(
            {
                name: Weight(x.value.shape, x.module, x.trainable, self.settings(name))
                for name, x in tensors.items()
                if name in self.own
            }
        )
        self._loaded: Tensors = {}

    def remake(self, dtype: str, seed: int) -> None:
        self.dtype, layer, args = dtype, self.side.layer, self.side.args
        vars(self).pop("original", None)
        gc.collect()
        with user_traceback():
            self.original = self.original_class(layer, args, InputSpec(()), seed, False, dtype)
            self.prepare()

    def warm_up(self, dtype: str) -> None:
        """Call a new model once, since some layers make their weights in their first call."""
        final, self.dtype = self.dtype, dtype
        self.run(self._xs, training=False)
        self.dtype = final

    def _load_own_file(self) -> None:
        if file := self.side.weights:
            try:
                self.read_weights(file)
            except Exception as error:
                raise CrosstrainError(f"{file}: the model cannot load it: {error}") from None

    def _after_training(self, names: Sequence[str]) -> Tensors:
        if names:
            self.run(self._xs, training=True)
        return {n: self.array(x).copy() for n, x in self.original.variables().items() if n in names}

    @property
    def module(self) -> Any:
        return self.original.model

    @property
    def stored_dtype(self) -> str:
        return "float32" if self.dtype.startswith("mixed") else self.dtype

    def summary(self) -> SideSummary:
        return SideSummary(
            source=self.side.source,
            framework=self.conventions.title,
            version=self.version,
            dtype=self.dtype,
            device=self.side.device,
            compiled=self.side.compile,
            python=platform.python_version(),
            tensors=len(self.own),
        )

    def trainable(self) -> dict[str, Any]:
        return {
            name: x for name, x in self.variables.items() if self.numbering.weights[name].trainable
        }

    def perturbed(self) -> Tensors:
        generator, weights = np.random.default_rng(0), self.numbering.weights
        return {name: perturbed(x, weights[name], generator) for name, x in self.own.items()}

    def load(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name, value in tensors.items():
            self.assign(self.variables[name], value)
        self._loaded |= tensors

    @contextmanager
    def jittered(self, size: float) -> Iterator[None]:
        """Move each weight by a few roundings."""
        held = self._loaded.copy()
        self.load(
            {name: x * jitter(x.shape, size, seed) for seed, (name, x) in enumerate(held.items())}
        )
        try:
            yield
        finally:
            self.load(held)

    def moved_statistics(self) -> Tensors:
        """Return the tensors that passes have changed since the last call, and put them back."""
        # A pass may have put another object in a buffer's place.
        self.variables |= {n: x for n, x in self.original.variables().items() if n in self.own}
        moved = {}
        for name in (name for name in self._loaded if not self.numbering.weights[name].trainable):
            value = self.array(tensor := self.variables[name])
            loaded = self.array(self.tensor(self._loaded[name], self.dtype_of(tensor)))
            if not np.array_equal(value, loaded):
                moved[name] = value.copy()
        self.load({name: self._loaded[name] for name in moved})
        return moved

    def inputs(self, xs: Sequence[np.ndarray], as_leaves: bool = False) -> list[Any]:
        make = self.leaf if as_leaves else self.tensor
        return [
            make(x, self.stored_dtype) if x.dtype.kind == "f" else self.tensor(x, str(x.dtype))
            for x in xs
        ]

    def outputs(self, tensors: Sequence[Any], training: bool, forward: Any = None) -> list[Any]:
        with user_traceback():
            returned = self.forward(forward or self.module, tensors, training)
        if not (found := [each for each in flattened(returned) if self.is_tensor(each)]):
            raise CrosstrainError(f"it returns {type(returned).__name__}, with no tensor in it")
        return found

    def run(self, xs: Sequence[np.ndarray], training: bool) -> list[np.ndarray]:
        """Run the model as the user would, with nothing watching."""
        with self.differentiating(False):
            return list(map(self.array, self.outputs(self.inputs(xs), training)))

    def predict(self, xs: Sequence[np.ndarray], is_random: bool = False) -> list[np.ndarray]:
        """Evaluate. A model is watched only if it draws numbers, or casts to float32 part-way."""
        self.original.generators.seed(0)
        with suppress(ModelFailed):
            if not is_random:
                outputs = self.run(xs, training=False)
                self.moved_statistics()
                return outputs
        tap = self.survey(xs, training=False)
        return [self.array(tap.tensors[each]) for each in tap.tape.outputs]

    def check_repeats(self, xs: Sequence[np.ndarray], is_random: bool) -> None:
        first = [y.copy() for y in self.predict(xs, is_random)]
        errors = map(relative_error, self.predict(xs, is_random), first)
        if max(errors) > precision_of(self.dtype).cap:
            raise CrosstrainError(
                "its outputs change from call to call in evaluation, so nothing can be compared; "
                "keep its state in buffers, or reset it in each call"
            )

    def watch(self, tap: Tap, tensors: Sequence[Any]) -> list[Any]:
        given = [self.copy(each) for each in tensors]
        self.original.generators.seed(0)
        drawn = host_random_state()
        for each in given:
            tap.add_input(each)
        try:
            with (
                self.watched(),
                tap.inside(replace(self.root(), is_builtin=False)),
                tap.listening(),
            ):
                outputs = self.outputs(given, tap.tape.training)
        finally:
            sys.settrace(None)
        tap.tape.has_free_draws |= host_random_state() != drawn
        tap.tape.outputs = list(map(tap.value_of, outputs))
        return [tap.tensors[each] for each in tap.tape.outputs]

    def survey(self, xs: Sequence[np.ndarray], training: bool) -> Tap:
        with self.differentiating(False):
            self.watch(tap := Tap(self, training), self.inputs(xs))
        self.moved_statistics()
        return tap

    def is_float(self, x: Any) -> bool:
        return self.is_tensor(x) and "float" in self.dtype_of(x)

    def derivative(
        self, function: Callable[[Any], Any], at: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        with self.differentiating(True) as backward:
            y = function(x := self.leaf(at, "float64"))
            (slopes,) = backward([y], [self.tensor(np.ones(at.shape), "float64")], [x])
        return self.array(y), np.zeros(at.shape) if slopes is None else slopes

    def handles(self) -> Iterator[tuple[str, Any]]:
        """Yield each object by which the model's code may hold a weight."""
        return iter(self.variables.items())

    def settings(self, name: str) -> Settings:
        """Say what a training loop would read from a weight, besides its gradient."""
        return {}

    def added_loss(self) -> float:
        """Give what the last pass has added to the loss, apart from the weights' penalties."""
        return 0.0

    @abstractmethod
    def prepare(self) -> None:
        """Put a new model on its device and in its type, with all its weights made."""

    @abstractmethod
    def root(self) -> Module: ...

    @abstractmethod
    def forward(self, module: Any, tensors: Sequence[Any], training: bool) -> Any: ...

    @abstractmethod
    def watched(self) -> AbstractContextManager[object]:
        """Send the framework's calls, and the entering of modules, to the current tap."""

    @abstractmethod
    def differentiating(self, is_on: bool) -> AbstractContextManager[Backward]: ...

    @abstractmethod
    def children(self, module: Any) -> list[tuple[Module, Any]]: ...

    @abstractmethod
    def compiled(self, module: Any) -> Callable[..., Any]: ...

    @abstractmethod
    def is_tensor(self, x: object) -> bool: ...

    @abstractmethod
    def dtype_of(self, tensor: Any) -> str: ...

    @abstractmethod
    def array(self, tensor: Any) -> np.ndarray:
        """Give a tensor's values, which may share its memory. Sixteen bits become float32."""

    @abstractmethod
    def tensor(self, values: np.ndarray, dtype: str) -> Any: ...

    @abstractmethod
    def leaf(self, values: np.ndarray, dtype: str) -> Any:
        """Make a tensor whose gradient can be asked for."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any: ...

    @abstractmethod
    def widened(self, argument: Any) -> Any:
        """Turn a float32 tensor, or that type's name, into float64."""

    @abstractmethod
    def has_gradient(self, tensor: Any) -> bool: ...

    @abstractmethod
    def assign(self, variable: Any, values: np.ndarray) -> None: ...

    @abstractmethod
    def read_weights(self, file: Path) -> None: ...

    @abstractmethod
    def write_weights(self, file: Path) -> None: ...


def model_class(side: Side) -> type[Model]:
    return importlib.import_module(f"crosstrain.diff.frameworks.{side.framework}").Model


def flattened(returned: Any) -> Iterator[Any]:
    for each in leaves(returned):
        if isinstance(each, Mapping):
            yield from flattened(list(each.values()))
        elif hasattr(each, "__dataclass_fields__"):
            yield from flattened(list(vars(each).values()))
        else:
            yield each
