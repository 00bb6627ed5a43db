"""A run's metrics and loss, told apart from those that another experiment gives the same name."""

import math
from dataclasses import dataclass

from crosstrain.models.model import imported_layers
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import Objective
from crosstrain.study.losses import Loss
from crosstrain.study.schema import ExperimentConfig

TEST_LOSS = Metric("test_loss", "loss", higher_is_better=False)
"""The loss, named as its column is. It leads where there is no metric."""


@dataclass(frozen=True)
class Defined(Metric):
    """The user's own loss or metric. Two are the same only if the same code computes them."""

    definition: str = ""


def definition_of(metric: Metric) -> str:
    return metric.definition if isinstance(metric, Defined) else ""


def loss_of(config: ExperimentConfig) -> Metric:
    loss = config.experiment.loss
    return _defined(TEST_LOSS, loss, config) if loss else TEST_LOSS


def metrics_of(config: ExperimentConfig, objective: Objective) -> tuple[Metric, ...]:
    """Give all that a run reports, of which the first leads."""
    own = config.experiment.metrics
    found = (_defined(x, own[x.name], config) if x.name in own else x for x in objective.reported)
    return tuple(found) or (loss_of(config),)


def _defined(metric: Metric, source: Loss, config: ExperimentConfig) -> Defined:
    definition = repr((source.call, sorted(source.args.items()), source.targets, source.output))
    if not source.call:
        # The model's code computes it, and a sweep over that code's arguments keeps its meaning.
        for layer in imported_layers(config.model).values():
            definition += layer.model_dump_json(include={"call", "file", "head"})
    about = metric.name, metric.title, metric.higher_is_better, (-math.inf, math.inf)
    return Defined(*about, definition=f"{definition}{metric.sign}")
