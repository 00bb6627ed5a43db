"""The facts about a run that decide which parts its train.py has."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.graph import PENALTY
from crosstrain.inference.trained import TrainedModel
from crosstrain.models.weights import read_weights
from crosstrain.port.summary import Summary
from crosstrain.study.experiments import Experiment, ObjectiveName
from crosstrain.training.schedule import Schedule

_LEADS = {"classification": "accuracy", "segmentation": "miou", "multi_label": "map"}


@dataclass(frozen=True)
class Recipe:
    run: TrainedModel
    summary: Summary

    @property
    def experiment(self) -> Experiment:
        return self.run.config.experiment

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.experiment, self.run.manifest.count("train"))

    @property
    def objective(self) -> ObjectiveName | None:
        """The built-in objective, which a run with its own loss may lack."""
        return self.run.manifest.objective if self.run.objective.built_in else None

    @property
    def classes(self) -> int:
        return len(self.run.manifest.classes)

    @property
    def ignore(self) -> int | None:
        return self.run.manifest.ignore if self.objective == "segmentation" else None

    @property
    def weighs_classes(self) -> bool:
        return bool(self.experiment.class_weights)

    @property
    def weighs_pixels(self) -> bool:
        """Whether the loss is a mean over labelled pixels, whose number varies."""
        return self.ignore is not None and not self.experiment.loss

    @property
    def chooses_epoch(self) -> bool:
        return self.experiment.keep == "best" or bool(self.experiment.patience)

    @property
    def lead(self) -> str:
        """The score that chooses an epoch. RMSE and perplexity rank epochs as the loss does."""
        return "loss" if self.experiment.metrics else _LEADS.get(self.objective or "", "loss")

    @property
    def micro_batches(self) -> int:
        """Dividing a batch changes only what a batch norm computes."""
        graph = self.run.graph
        is_changed = graph.updates or any(graph.of_op("batch_norm_training"))
        return self.experiment.micro_batches if is_changed else 1

    @property
    def is_random(self) -> bool:
        graph = self.run.graph
        return draws.KEYS in graph.inputs or any(graph.of_op("dropout"))

    @property
    def has_penalty(self) -> bool:
        if self.summary.target == "keras":
            return bool(self.run.graph.penalties) or PENALTY in self.run.graph.outputs
        return self.summary.has_penalty

    @cached_property
    def frozen_penalty(self) -> float:
        """The L2 term of the frozen tensors, which a run's loss includes."""
        graph = self.run.graph
        frozen = [each for each in graph.parameters.values() if each.l2 and not each.trainable]
        weights = read_weights(self.run.weights, frozen) if frozen else {}
        return sum(p.l2 * float(np.square(weights[p.name], dtype=float).sum()) for p in frozen)
