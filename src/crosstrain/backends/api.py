"""All that the training loop asks of a framework. Arrays cross as NumPy, images as N×H×W×C."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np

from crosstrain.backends.info import Device
from crosstrain.backends.storage import Storage
from crosstrain.models.graph import Graph
from crosstrain.models.nodes import Node
from crosstrain.models.rewrites import pool_first
from crosstrain.models.weights import Tensors
from crosstrain.study.experiments import Precision, Preset
from crosstrain.study.optimizers import Adam, AdamW, Optimizer, Sgd


@dataclass(frozen=True)
class Group:
    optimizer: Optimizer
    tensors: tuple[str, ...]

    @property
    def slots(self) -> tuple[str, ...]:
        """The optimizer's state for each tensor, which files name `<tensor>:<slot>`."""
        if isinstance(self.optimizer, Sgd):
            return ("velocity",) if self.optimizer.momentum else ()
        return ("m", "v")


@dataclass(frozen=True)
class NetworkSpec:
    graph: Graph
    groups: tuple[Group, ...] = ()
    preset: Preset = "tuned"
    precision: Precision | Literal["float64"] = "float32"
    device: Device = "cpu"
    threads: int = 1
    xla: bool = False

    @property
    def dtype(self) -> str:
        """Of the weights, the inputs and the loss."""
        return "float64" if self.precision == "float64" else "float32"

    @property
    def compute_dtype(self) -> str:
        mixed = self.precision.startswith("mixed_")
        return self.precision.removeprefix("mixed_") if mixed else self.dtype

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The same in every backend, so that parity can compare layer by layer."""
        return pool_first(self.graph.nodes) if self.preset == "tuned" else self.graph.nodes


@dataclass(frozen=True)
class Batch:
    """A step's batch, or one share of it. Adding up the shares' losses gives the batch's."""

    inputs: np.ndarray
    """On a GPU it may be an array from the session's storage."""
    labels: np.ndarray
    targets: np.ndarray
    """The loss is -sum(targets × log_softmax(logits)): they hold smoothing, weights and 1/total."""
    masks: dict[str, np.ndarray]
    """For each dropout layer: uint8, 1 where a value is kept."""
    total: int
    """Examples in the whole batch."""
    present: bool = True
    """False for an empty share. Kernels dislike those, so it holds one row that counts nowhere."""

    def share(self, index: int, count: int) -> "Batch":
        return self.rows(share_of(len(self.labels), index, count))

    def rows(self, rows: slice) -> "Batch":
        present = rows.start < rows.stop
        rows = rows if present else slice(0, 1)
        return Batch(
            self.inputs[rows],
            self.labels[rows] if present else np.full(1, -1, self.labels.dtype),
            self.targets[rows] if present else np.zeros_like(self.targets[rows]),
            {name: mask[rows] for name, mask in self.masks.items()},
            self.total,
            self.present and present,
        )


def share_of(length: int, index: int, count: int) -> slice:
    """The `index`th of `count` even runs of rows. The first is never the empty one."""
    return slice(-(-length * index // count), -(-length * (index + 1) // count))


def odd_runs(length: int, count: int) -> list[slice]:
    """Nearly even runs of rows, whose lengths are not multiples of 8 where that can be helped.

    Rows that lie a large power of two apart share cache sets, which halves a product's speed.
    """
    ends = [share_of(length, index, count).start for index in range(count + 1)]
    if length // count >= 16 and length % (8 * count) == 0:
        for index in range(1, count, 2):
            ends[index] -= 1
    return [slice(*pair) for pair in pairwise(ends)]


@dataclass(frozen=True)
class Update:
    rates: tuple[float, ...]
    """Each group's learning rate, with its schedule applied."""
    number: int
    """Counted from 1, for Adam's bias correction."""
    loss_scale: float = 1.0
    stop: bool = False
    """This worker's wish to stop, which travels with the gradients so that all stop together."""


def corrected_rate_and_epsilon(adam: Adam | AdamW, rate: float, number: int) -> tuple[float, float]:
    """With these, `rate × m / (√v + epsilon)` on the raw moments is the paper's Adam."""
    root = math.sqrt(1 - adam.beta2**number)
    return rate * root / (1 - adam.beta1**number), adam.epsilon * root


@dataclass(frozen=True)
class StepResult:
    """Over the whole batch, from before the update."""

    loss: float
    l2_loss: float
    correct: int
    stop: bool = False
    overflowed: bool = False
    """The scaled gradients were not finite, so the update was skipped."""


@dataclass(frozen=True)
class Observation:
    loss: float
    outputs: Tensors
    """Each layer's, by name."""
    gradients: Tensors


@dataclass(frozen=True)
class State:
    """In the layout that files use, whatever the framework's own is."""

    weights: Tensors
    slots: Tensors = field(default_factory=dict)

    @staticmethod
    def tensor_of(name: str) -> str:
        """The tensor that a slot belongs to. For a tensor's own name, that name."""
        tensor, _, slot = name.rpartition(":")
        return tensor if tensor and "." not in slot else name


class Network(Protocol):
    @property
    def tuning(self) -> tuple[str, ...]:
        """What `tuned` did to this model."""

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        """Gradients, reduce, apply. Calling the result waits for the device."""

    def observe(self, batch: Batch, loss_scale: float = 1.0) -> Observation:
        """The first half of `train`, laid open. It moves the batch-norm statistics."""

    def apply(self, gradients: Tensors, update: Update) -> None:
        """The second half of `train`."""

    def predict(self, inputs: np.ndarray) -> np.ndarray: ...

    def read_state(self) -> State:
        """In C order, so that a checkpoint needs no second copy."""

    def write_state(self, state: State) -> None:
        """Sets the tensors that `state` has, and leaves the rest."""


@dataclass(frozen=True)
class ProcessGroup:
    """The workers of one run, and which of them this process is."""

    rank: int = 0
    addresses: tuple[str, ...] = ()
    """host:port for each worker. Empty for one that works alone."""

    @property
    def size(self) -> int:
        return len(self.addresses) or 1


class Session(Protocol):
    """A framework that is set up, and connected to its team, in this process."""

    @property
    def versions(self) -> dict[str, str]: ...

    def build(self, spec: NetworkSpec) -> Network: ...

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of a float64 array over the team."""

    @property
    def storage(self) -> Storage:
        """Where examples can be kept beside the network."""

    def peak_device_memory(self) -> int | None:
        """In bytes. None on the CPU."""


class Backend(Protocol):
    """A backend's `backend` module."""

    def start(self, spec: NetworkSpec, process_group: ProcessGroup) -> Session:
        """Once a process. Threads and device are fixed here, to suit `spec`."""
