"""What a backend's `backend.py` supplies: variables, gradients, compiling and collectives."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosstrain.backends.api import AVERAGE, Group, NetworkSpec, ProcessGroup, Update, Value
from crosstrain.backends.info import Device
from crosstrain.backends.operations import Operations
from crosstrain.backends.program import Program, Values
from crosstrain.errors import CrosstrainError
from crosstrain.graph.rewrites.convolutions import Choices
from crosstrain.graph.rewrites.layouts import Layouts
from crosstrain.graph.rewrites.sequences import Pass
from crosstrain.study.optimizers import Adam, AdamW, Rmsprop, Sgd, WithMoments


@dataclass(frozen=True)
class Preferences:
    """How a framework is best given a graph."""

    layouts: Layouts = field(default_factory=Layouts)
    convolutions: Choices = field(default_factory=Choices)
    passes: tuple[Pass, ...] = ()
    shards: int = 1
    """How many shards of a batch run side by side."""
    is_eager: bool = False
    """Whether each shard needs a thread, with a pass of its own."""
    pools_first: bool = True
    """Only a lowering whose layers parity does not compare may do without."""
    composes_batch_norm: bool = False
    """Whether even a whole batch goes through `normalize_shares`."""
    needs_even_shares: bool = False
    """Whether every worker must be given arrays of the same shapes."""
    slow_in_16_bits: tuple[str, ...] = ()
    """The operations that are quicker in float32. `grouped` stands for such convolutions."""
    notes: tuple[str, ...] = ()
    """What else `tuned` does there."""
    for_few: "Preferences | None" = None
    """How to predict a few examples, if the rewrites that pay for a batch would cost them time."""


class Coefficients(NamedTuple):
    """What changes from step to step in one group's update."""

    rate: Value
    number: Value
    corrected_rate: Value
    corrected_epsilon: Value
    """`corrected_rate × m / (√v + corrected_epsilon)` on the raw moments is the paper's Adam."""


class Span(NamedTuple):
    """One call of a kernel, as a profiler saw it, with times in seconds."""

    name: str
    thread: object
    start: float
    seconds: float


def chrome_spans(folder: Path, category: str) -> Iterator[Span]:
    """Read one category of events from the traces that a profiler wrote in Chrome's format."""
    for file in folder.rglob("*.json"):
        trace = json.loads(file.read_bytes())
        events = [each for each in trace["traceEvents"] if each.get("cat") == category]
        # As seconds since the epoch, times would lose their microseconds.
        zero = min((each["ts"] for each in events), default=0)
        for each in events:
            yield Span(each["name"], each["tid"], (each["ts"] - zero) / 1e6, each["dur"] / 1e6)


def coefficients_of(groups: Sequence[Group], update: Update) -> list[float]:
    """Each group's `Coefficients`, one after another."""
    numbers: list[float] = []
    for group, rate in zip(groups, update.rates, strict=True):
        numbers += rate, update.number
        if isinstance(adam := group.optimizer, WithMoments):
            root = math.sqrt(1 - adam.beta2**update.number)
            numbers += rate * root / (1 - adam.beta1**update.number), adam.epsilon * root
        else:
            numbers += 0, 0
    return numbers


def check_gpu(framework: str, spec: NetworkSpec, capability: tuple[int, ...] | None) -> None:
    """`capability` is that of the GPU that the framework sees, or None if it sees none."""
    if capability is None:
        raise CrosstrainError(
            f"execution.device: this {framework} sees no GPU; run `crosstrain doctor`, or set "
            "`device: cpu`"
        )
    if spec.precision in ("tf32", "mixed_bfloat16") and capability < (8, 0):
        raise CrosstrainError(f"precision: {spec.precision} needs an Ampere GPU or a newer one")


def cuda_versions() -> dict[str, str]:
    """Read the versions of the CUDA libraries that are installed beside the framework."""
    names = {"cuda-runtime": "cuda", "cudnn": "cudnn", "cublas": "cublas", "nccl": "nccl"}
    pattern = re.compile(rf"nvidia-({'|'.join(names)})(-cu\d+)?")
    found = ((pattern.fullmatch(f"{d.name}".replace("_", "-")), d) for d in distributions())
    return {names[match[1]]: each.version for match, each in found if match}


class Backend(ABC):
    """A framework that is set up in this process, and connected to its process group.

    A *state* maps each tensor and slot to a variable. Whatever changes one rebinds it in the state,
    so a framework may update in place or make new arrays.
    """

    own_versions: dict[str, str]
    traces = False
    """Whether `compile` runs a function's Python only once."""

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup) -> None:
        self.process_group, self.on_gpu = process_group, spec.device == "gpu"
        self.ops = self.operations(spec)

    @property
    def versions(self) -> dict[str, str]:
        return self.own_versions | (cuda_versions() if self.on_gpu else {})

    @abstractmethod
    def operations(self, spec: NetworkSpec) -> Operations: ...

    @abstractmethod
    def preferences(self, spec: NetworkSpec) -> Preferences: ...

    @abstractmethod
    def put(self, values: np.ndarray | Value) -> Value:
        """The values as a tensor on the device. Any thread may call this."""

    def fetch(self, value: Value) -> np.ndarray:
        return np.asarray(value)

    def fetch_later(self, value: Value) -> Callable[[], np.ndarray]:
        return partial(self.fetch, value)

    @abstractmethod
    def device_of(self, value: Value) -> Device: ...

    def scalars(self, vector: np.ndarray | Value) -> list[Value]:
        return vector.tolist()

    def variable(self, name: str, values: np.ndarray) -> Value:
        return self.put(values)

    def view(self, value: Value, values: slice) -> Value:
        """A run of a flattened tensor, in the same memory. Only eager shards need it."""
        raise NotImplementedError

    @abstractmethod
    def assign(self, state: Values, name: str, value: Value) -> None: ...

    @abstractmethod
    def differentiate(
        self, function: Callable[[Values], tuple[Value, Any]], variables: Values
    ) -> tuple[Values, Any]:
        """The gradients of the function's first result, and its second."""

    def at_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a pure function that will not be called again, in whichever way is quickest."""
        return function(*arguments)

    def compile(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        """Bind `function` to its first argument. `signature` has the `Type`s of the others."""
        return partial(function, state)

    def compile_step(
        self, step: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        """Compile the training step, which alone may reduce over the process group."""
        return self.compile(step, state, spec, signature)

    def compile_reading(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        """Compile a function that leaves the state as it is."""
        return self.compile(function, state, spec, signature)

    def compile_forward(self, program: Program, spec: NetworkSpec) -> Callable[..., Any]:
        """A compiler that takes no gradients is given the forward pass and the loss here."""
        return program

    def when(self, condition: Value, change: Callable[[Values], None], state: Values) -> None:
        if condition:
            change(state)

    @abstractmethod
    def all_reduce(self, value: Value) -> Value:
        """The sum over the process group. It has a gradient."""

    def all_reduce_many(self, values: list[Value]) -> list[Value]:
        if self.process_group.world_size == 1:
            return values
        # One message for all of them, since each has a cost of its own.
        ops, lengths = self.ops, [math.prod(value.shape) for value in values]
        joined = self.all_reduce(ops.concat(*(ops.reshape(x, (-1,)) for x in values), axis=0))
        pieces = zip(ops.split(joined, 0, lengths), values, strict=True)
        return [ops.reshape(piece, tuple(value.shape)) for piece, value in pieces]

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of a float64 array over the process group."""
        alone = self.process_group.world_size == 1
        return values if alone else self.fetch(self.all_reduce(self.put(values)))

    def update(
        self, spec: NetworkSpec, state: Values, gradients: Values, numbers: Sequence[Value]
    ) -> None:
        """Take one step of each group's optimizer, for the tensors that have a gradient."""
        width = len(Coefficients._fields)
        for place, group in enumerate(spec.groups):
            now = Coefficients(*numbers[place * width : (place + 1) * width])
            own = {name: gradients[name] for name in group.tensors if name in gradients}
            if not own:
                continue
            if isinstance(optimizer := group.optimizer, WithMoments):
                self.adam(spec, state, own, optimizer, now)
                continue
            if decay := optimizer.weight_decay:
                own = {name: gradient + state[name] * decay for name, gradient in own.items()}
            if isinstance(optimizer, Rmsprop):
                own = self.rms_scaled(state, own, optimizer)
            self.sgd(spec, state, own, optimizer, now.rate)

    def rms_scaled(self, state: Values, gradients: Values, rmsprop: Rmsprop) -> Values:
        """Divide gradients by their running root mean square. RMSprop is SGD on the result."""
        scaled, rho = {}, rmsprop.rho
        for name, gradient in gradients.items():
            v = state[f"{name}:v"] * rho + gradient * gradient * (1 - rho)
            self.assign(state, f"{name}:v", v)
            scaled[name] = gradient / (self.ops.sqrt(v) + rmsprop.epsilon)
        return scaled

    def average(self, spec: NetworkSpec, state: Values) -> None:
        """Move each moving average towards its tensor."""
        for name in spec.averaged:
            mean = state[name + AVERAGE]
            self.assign(state, name + AVERAGE, mean + (state[name] - mean) * (1 - (spec.ema or 0)))

    def sgd(
        self, spec: NetworkSpec, state: Values, gradients: Values, sgd: Sgd | Rmsprop, rate: Value
    ) -> None:
        for name, step in gradients.items():
            if sgd.momentum:
                velocity = state[f"{name}:velocity"] * sgd.momentum + step
                self.assign(state, f"{name}:velocity", velocity)
                step = step + velocity * sgd.momentum if sgd.nesterov else velocity
            self.assign(state, name, state[name] - step * rate)

    def adam(
        self,
        spec: NetworkSpec,
        state: Values,
        gradients: Values,
        adam: Adam | AdamW,
        now: Coefficients,
    ) -> None:
        for name, gradient in gradients.items():
            m = state[f"{name}:m"] * adam.beta1 + gradient * (1 - adam.beta1)
            v = state[f"{name}:v"] * adam.beta2 + gradient * gradient * (1 - adam.beta2)
            weight = state[name]
            if adam.decay:
                weight = weight - weight * (now.rate * adam.decay)
            weight = weight - m * now.corrected_rate / (self.ops.sqrt(v) + now.corrected_epsilon)
            for each, value in ((f"{name}:m", m), (f"{name}:v", v), (name, weight)):
                self.assign(state, each, value)

    def keep_rows(self, values: np.ndarray) -> Callable[[Value], Value]:
        """Put the values on the device, and return a function that gathers rows as floats."""
        kept = self.put(values)
        return lambda index: self.ops.cast(self.ops.take(kept, index, 0), "float")

    @abstractmethod
    def peak_device_memory(self) -> int | None:
        """In bytes. None on the CPU."""

    @abstractmethod
    def trace(self, folder: Path, first_step: int) -> AbstractContextManager[Callable[[int], None]]:
        """Run the framework's profiler. Yield a function to call as each further step begins."""

    @abstractmethod
    def kernels(self, folder: Path) -> Iterable[Span]:
        """Read the kernels that ran on this backend's device from what `trace` wrote."""
