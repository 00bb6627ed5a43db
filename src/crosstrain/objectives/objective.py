"""All that the rest of crosstrain knows of an objective."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import LABELS, Fields
from crosstrain.graph.operations import Shape
from crosstrain.objectives.metrics import LOSS, Metric
from crosstrain.results.records import Evaluation, Mistake, Scores


@dataclass(frozen=True)
class WholeSplit(Metric):
    """A metric that is no mean over examples, such as one made from a split's summed counts."""


class Objective(Protocol):
    metrics: tuple[Metric, ...]
    """The metrics that each step and each epoch record.

    One that is `WholeSplit` is recorded only for held-out data, from `scores`. Its sum in
    `build_loss` and its column in `judge` are zero.
    """
    reported: tuple[Metric, ...]
    """What `scores` gives: `metrics`, then any that only the final evaluation records."""
    evaluation_type: type[Evaluation]
    """The type that evaluation.json is read as, which checks the objective's own fields."""
    outputs: int
    """How many values the model must give for each example, or for each token."""
    target: float | None = None
    """The report times how long the first metric takes to reach this."""
    takes_logits: bool = True
    tokens_per_sample: int | None = None
    """Set where speed is quoted in tokens."""

    @property
    def lead(self) -> Metric:
        """The score that leads the report: the first metric, or else the loss."""
        return self.metrics[0] if self.metrics else LOSS

    @property
    def built_in(self) -> "Objective | None":
        """The objective of crosstrain's that says what the outputs mean, if one does."""
        return self

    @property
    def judged_columns(self) -> int:
        return 1 + len(self.metrics)

    def misfit(self, shape: Shape) -> str | None:
        """If a model's output for one example cannot have this shape, say what the dataset has."""

    def terms(self, examples: int, batch: Callable[[], Fields]) -> int:
        """How many terms a batch's loss is the mean of. `batch` reads all of it but the inputs."""
        return examples

    def targets(self, fields: Fields, total: int) -> Fields:
        """The inputs of the loss, for some of a batch whose loss has `total` terms."""
        return {LABELS: fields[LABELS], "weights": np.full(len(fields[LABELS]), 1 / total)}

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        """Add a share's part of the batch's loss, and each metric's sum over its examples."""

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        """What an exported model returns, starting with the outputs themselves."""

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        """A row for each example, in float64: its loss, each metric, and what `scores` needs."""

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> Scores: ...

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        """The answer for each example. Runs are said to disagree only where these are integers."""

    def mistakes(self, judged: np.ndarray, labels: np.ndarray, count: int) -> tuple[Mistake, ...]:
        """The examples that most deserve a look."""
        return ()
