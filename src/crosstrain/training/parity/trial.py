"""The few steps that both halves of a parity check take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from crosstrain.backends.api import Batch, NetworkSpec, Update, share_of
from crosstrain.backends.info import hand_back_freed_memory
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.graph.graph import Graph
from crosstrain.graph.high_level import in_default_forms
from crosstrain.models.weights import Tensors, read_weights
from crosstrain.results.records import WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.batches import Batches
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import network_spec, starting_weights
from crosstrain.training.transforms import Preprocessing

STEPS, LARGE_MODEL_STEPS, LARGE_MODEL_PARAMETERS = 3, 2, 10_000_000
FEWEST_EXAMPLES, MOST_EXAMPLES, FLOPS_PER_STEP = 4, 32, 2e10
# With two, a ReLU that rounding tips on one batch can be told from a fault in that shape.
TRAIN_STEPS_PER_SHAPE = 2
# High enough to lift small float16 gradients, and low enough that they do not overflow.
FLOAT16_LOSS_SCALE = 128.0

Method = Literal["observe", "train", "predict"]


@dataclass(frozen=True)
class TrialStep:
    method: Method
    """Only `observe` moves the weights on. The others all start from where it left them."""
    batch: Batch
    update: Update

    @property
    def size(self) -> int:
        return len(self.batch)


@dataclass(frozen=True)
class Trial:
    spec: NetworkSpec
    weights: Tensors
    steps: tuple[TrialStep, ...]


def in_float64(step: TrialStep) -> TrialStep:
    """Drop the loss scale. A network casts the batch for itself."""
    return replace(step, update=replace(step.update, loss_scale=1.0))


def trials(
    config: ExperimentConfig, data: Path, graph_file: Path, seed: int, placement: WorkerPlacement
) -> tuple[Trial, Trial]:
    """The first is in the run's own precision, and the second in float64."""
    manifest, graph = read_manifest(data, config), Graph.read(graph_file)
    if is_large := graph.parameter_count > LARGE_MODEL_PARAMETERS:
        # Tensors of two precisions come and go, and would leave gigabytes of holes in the heap.
        hand_back_freed_memory()
    experiment = config.experiment
    own = network_spec(config, manifest, graph, placement)
    if experiment.resume_from:
        weights = read_weights(experiment.resume_from, graph.parameters.values())
    else:
        weights = starting_weights(config, graph, seed, graph_file)
    examples, examples_count = open_split(data, "train", manifest), manifest.count("train")
    schedule = Schedule(experiment, examples_count)
    transform = Preprocessing.of(config, graph.normalisation)
    scale = FLOAT16_LOSS_SCALE if own.precision == "mixed_float16" else 1.0

    def update(step: int) -> Update:
        rates = tuple(schedule.rate(group.optimizer, step) for group in own.groups)
        return Update(rates, step + 1, scale)

    def batch(size: int, epoch: int, parts: int = 1) -> Batch:
        """Take an epoch's first batch, since that one is never cut short."""
        changes = {"batch_size": size, "shuffle": True, "micro_batches": parts}
        resized = experiment.model_copy(update=changes)
        batches = Batches(examples, transform, resized, own, seed)
        return batches.at(epoch * Schedule(resized, examples_count).steps_per_epoch)

    def prediction(split: str, size: int) -> TrialStep:
        fields = open_split(data, split, manifest).rows(slice(size), transform)
        return TrialStep("predict", Batch(fields, size), update(0))

    workers = experiment.distribute.shares
    whole = _batch_sizes(examples_count, experiment.batch_size)
    shares = {share for size in whole for share in _share_sizes(size, workers)}
    flops = in_default_forms(graph).training_flops
    affordable = max(FEWEST_EXAMPLES, int(FLOPS_PER_STEP // max(1, flops)))
    parts = {part for size in whole for part in _share_sizes(size, experiment.micro_batches)}
    shapes = parts | {share for part in parts for share in _share_sizes(part, workers)}
    capped = min(max(parts), MOST_EXAMPLES, affordable)
    count = LARGE_MODEL_STEPS if is_large else STEPS
    smaller = sorted((size for size in shapes if size < capped), reverse=True)
    observed = [
        TrialStep("observe", batch(size, step), update(step))
        for step, size in enumerate([capped] * count + smaller)
    ]
    trained = [
        TrialStep("train", batch(size, count + repeat, experiment.micro_batches), update(0))
        for size in sorted(shares if graph.trainable else (), reverse=True)
        for repeat in range(TRAIN_STEPS_PER_SHAPE)
    ]
    evaluated = {
        size: split
        for split in ("validation", "test")
        for share in _share_sizes(manifest.count(split), workers)
        for size in _batch_sizes(share, experiment.scoring_batch_size)
    }
    if own.is_tuned_on_cpu:
        # A few examples have a lowering of their own.
        evaluated.setdefault(1, "train")
    predicted = [prediction(split, size) for size, split in evaluated.items()]
    exact = replace(own, precision="float64", compiled=False)
    return (
        Trial(own, weights, (*observed[:count], *trained, *predicted)),
        Trial(exact, weights, tuple(map(in_float64, observed))),
    )


def _batch_sizes(examples: int, batch_size: int) -> list[int]:
    return [size for size in (min(examples, batch_size), examples % batch_size) if size]


def _share_sizes(examples: int, workers: int) -> Iterator[int]:
    shares = (share_of(examples, rank, workers) for rank in range(workers))
    return (share.stop - share.start for share in shares if share.start < share.stop)
