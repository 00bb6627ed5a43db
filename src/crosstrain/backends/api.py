"""All that the training loop asks of a framework. Arrays cross as NumPy, images as N×H×W×C."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Literal, Protocol, cast

import numpy as np

from crosstrain.backends.info import Device
from crosstrain.graph.division import Division
from crosstrain.graph.graph import INPUTS, Fields, Graph
from crosstrain.graph.operations import DType
from crosstrain.graph.rewrites.idioms import with_biases
from crosstrain.graph.rewrites.pool_first import pool_first
from crosstrain.models.weights import TensorSource
from crosstrain.objectives.objective import Objective
from crosstrain.study.experiments import Precision, Preset
from crosstrain.study.optimizers import Optimizer, Rmsprop, WithMoments

Value = Any
"""A framework's tensor."""
FEWEST_EXAMPLES = 4
"""A smaller shard is not worth a thread."""
AVERAGE = ":ema"
"""The slot with a tensor's moving average."""
_USUAL_EXAMPLES, _SMALL_FLOPS = 32, 30_000_000


@dataclass(frozen=True)
class Group:
    optimizer: Optimizer
    tensors: tuple[str, ...]

    @property
    def slots(self) -> tuple[str, ...]:
        """The optimizer's state for each tensor, which files name `<tensor>:<slot>`."""
        if isinstance(self.optimizer, WithMoments):
            return ("m", "v")
        velocity = ("velocity",) if self.optimizer.momentum else ()
        return ("v", *velocity) if isinstance(self.optimizer, Rmsprop) else velocity


@dataclass(frozen=True)
class NetworkSpec:
    graph: Graph
    objective: Objective
    groups: tuple[Group, ...] = ()
    preset: Preset = "tuned"
    precision: Precision | Literal["float64"] = "float32"
    device: Device = "cpu"
    threads: int = 1
    compiled: bool = False
    deterministic: bool = True
    accumulates: bool = False
    """Whether batches come as micro-batches."""
    share_size: int = _USUAL_EXAMPLES
    """How many examples a worker trains on at once."""
    ema: float | None = None
    """The decay of the weights' moving average, if one is kept."""

    @property
    def shards(self) -> int:
        """Each thread takes a shard, unless there are too few examples to share out evenly."""
        is_worth_it = self.shard_size(self.threads) >= FEWEST_EXAMPLES
        return self.threads if is_worth_it and self.division.is_by_example else 1

    @cached_property
    def division(self) -> Division:
        return Division(self.ordered)

    def shard_size(self, shards: int) -> int:
        """Rewrites are chosen for it. Predictions must not depend on how a model was trained."""
        return -(-self.share_size // shards) if self.groups else _USUAL_EXAMPLES

    @property
    def is_small(self) -> bool:
        """Whether predicting one example is mostly the cost of calling the kernels."""
        return sum(map(self.graph.flops_of, self.graph.nodes)) < _SMALL_FLOPS

    @property
    def clip_norm(self) -> float | None:
        return self.groups[0].optimizer.clip_norm if self.groups else None

    @property
    def dtype(self) -> str:
        """The type of the weights, the inputs and the loss."""
        return "float64" if self.precision == "float64" else "float32"

    @property
    def is_mixed(self) -> bool:
        return self.precision.startswith("mixed_")

    @property
    def narrow(self) -> DType | None:
        """The 16-bit type of a mixed precision."""
        return cast(DType, self.precision.removeprefix("mixed_")) if self.is_mixed else None

    @property
    def is_tuned_on_cpu(self) -> bool:
        return self.preset == "tuned" and self.device == "cpu"

    @cached_property
    def ordered(self) -> Graph:
        """The layers as every backend runs them, so that parity can compare them one by one."""
        return pool_first(self.with_biases) if self.preset == "tuned" else self.graph

    @property
    def pools_first(self) -> bool:
        return self.preset == "tuned" and self.ordered is not self.with_biases

    @cached_property
    def with_biases(self) -> Graph:
        return with_biases(self.graph)

    @cached_property
    def averaged(self) -> tuple[str, ...]:
        """The tensors with a moving average: all that training changes."""
        moving = dict.fromkeys((*self.graph.trainable, *self.graph.updates))
        return tuple(moving) if self.ema and self.groups else ()

    @property
    def slots(self) -> list[str]:
        own = [f"{name}:{slot}" for g in self.groups for name in g.tensors for slot in g.slots]
        return own + [name + AVERAGE for name in self.averaged]


@dataclass(frozen=True)
class Batch:
    """A step's batch, or one share of it. Adding up the shares' losses gives the batch's."""

    fields: Fields
    """The model's inputs, the objective's targets, and each dropout's mask of kept values.

    On a GPU the inputs may be a tensor that is there already.
    """
    total: int
    """Examples in the whole batch, or in the whole of this micro-batch."""
    present: bool = True
    """False for an empty share. Kernels dislike those, so it holds one row that counts nowhere."""
    earlier: tuple["Batch", ...] = ()
    """The micro-batches of the same step that come before this one."""

    def __len__(self) -> int:
        return int(self.inputs.shape[0])

    @property
    def inputs(self) -> np.ndarray:
        return self.fields[INPUTS]

    def having(self, **fields: np.ndarray) -> "Batch":
        return replace(self, fields=self.fields | fields)

    def rows(self, rows: slice) -> "Batch":
        if rows.start == rows.stop:
            return replace(self.rows(slice(0, 1)), present=False)
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Batch(fields, self.total, self.present)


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
    """A worker's request to stop, which travels with the gradients so that all stop together."""


@dataclass(frozen=True)
class StepResult:
    """The loss and metrics of the whole batch, from before the update."""

    loss: float
    l2_loss: float
    metrics: tuple[float, ...]
    """Each metric's sum over the examples."""
    stop: bool = False
    overflowed: bool = False
    """The scaled gradients were not finite, so the update was skipped."""


@dataclass(frozen=True)
class Observation:
    loss: float
    outputs: TensorSource
    """Each layer's output, by name."""
    gradients: TensorSource


@dataclass(frozen=True)
class State:
    """Weights and optimizer state, in the layout of files, whatever the framework's own is."""

    weights: TensorSource
    slots: TensorSource = field(default_factory=dict)

    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        return chain(self.weights.items(), self.slots.items())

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

    def apply(self, gradients: TensorSource, update: Update) -> None:
        """The second half of `train`."""

    def predict(self, fields: Fields) -> Fields:
        """Compute each of the model's outputs from the fields that it takes."""

    def score(self, fields: Fields) -> Fields:
        """As `predict`, with the user's own loss and metrics for this batch."""

    def read_state(self, with_slots: bool = True) -> State:
        """Copy the state out in C order, so that a checkpoint needs no second copy."""

    def write_state(self, state: State) -> None:
        """Set the tensors that `state` has, and leave the rest."""


@dataclass(frozen=True)
class ProcessGroup:
    """The workers of one run, and which of them this process is."""

    rank: int = 0
    addresses: tuple[str, ...] = ()
    """host:port for each worker. Empty for one that works alone."""

    @property
    def world_size(self) -> int:
        return len(self.addresses) or 1
