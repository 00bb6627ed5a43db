"""The few steps that both halves of a parity check take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from crosstrain.backends.protocol import Batch, Blueprint, Update
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.model.graph import build_graph
from crosstrain.model.weights import Tensors, read_weights, starting_weights
from crosstrain.study.records import Placement
from crosstrain.training.batches import Batches
from crosstrain.training.blueprints import make_blueprint
from crosstrain.training.inputs import Preprocessing
from crosstrain.training.schedules import Course
from crosstrain.training.work import Work

STEPS, LARGE_MODEL_STEPS, LARGE_MODEL_PARAMETERS = 3, 2, 10_000_000
FEWEST_EXAMPLES, MOST_EXAMPLES, FLOPS_PER_STEP = 4, 32, 2e10
# High enough to lift small float16 gradients, and low enough that they do not overflow.
FLOAT16_LOSS_SCALE = 128.0


@dataclass(frozen=True)
class Trial:
    blueprint: Blueprint
    weights: Tensors
    steps: tuple[tuple[Batch, Update], ...]


def trials(work: Work, placement: Placement) -> Iterator[Trial]:
    """One in the run's own precision, then one in float64."""
    setup, manifest = work.setup, read_manifest(work.data)
    experiment, graph = setup.experiment, build_graph(setup, manifest)
    own = make_blueprint(setup, graph, placement, trains=True)
    if experiment.resume_from:
        weights = read_weights(experiment.resume_from, graph.tensors.values())
    else:
        weights = starting_weights(setup, graph, work.seed)
    affordable = max(FEWEST_EXAMPLES, int(FLOPS_PER_STEP // max(1, graph.training_flops)))
    size = min(experiment.batch_size, MOST_EXAMPLES, affordable)
    batches = Batches(
        open_split(work.data, "train"),
        Preprocessing.of(setup),
        manifest.class_counts["train"],
        experiment.model_copy(update={"batch_size": size}),
        graph,
        work.seed,
    )
    course = Course(experiment, manifest.count("train"))
    count = LARGE_MODEL_STEPS if graph.parameters > LARGE_MODEL_PARAMETERS else STEPS
    for blueprint in (own, replace(own, precision="float64", xla=False)):
        scale = FLOAT16_LOSS_SCALE if blueprint.precision == "mixed_float16" else 1.0
        steps = []
        for step in range(count):
            batch, dtype = batches.at(step), blueprint.dtype
            inputs, targets = batch.inputs.astype(dtype), batch.targets.astype(dtype)
            rates = tuple(course.rate(group.optimizer, step) for group in blueprint.groups)
            steps.append(
                (replace(batch, inputs=inputs, targets=targets), Update(rates, step + 1, scale))
            )
        yield Trial(blueprint, weights, tuple(steps))
