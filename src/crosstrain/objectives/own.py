"""The user's own loss and metrics, which the graph computes, beside any built-in objective."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, METRIC, OWN_LOSS, Fields
from crosstrain.graph.operations import Shape
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Evaluation, Mistake, Scores
from crosstrain.study.experiments import Experiment


class Own(Objective):
    """A judged row has the loss, each metric, and then the built-in objective's whole row."""

    def __init__(self, experiment: Experiment, base: Objective | None, outputs: int) -> None:
        self._base, self._has_loss = base, experiment.loss is not None
        self._names = tuple(experiment.metrics)
        own = tuple(
            Metric(name, name, each.better == "higher", (-math.inf, math.inf))
            for name, each in experiment.metrics.items()
        )
        # The user's metric takes the place of a built-in one with its name.
        theirs, reported = (base.metrics, base.reported) if base else ((), ())
        self._kept = [n for n, each in enumerate(theirs) if each.name not in self._names]
        self.metrics = (*own, *(theirs[n] for n in self._kept))
        self.reported = (*own, *(each for each in reported if each.name not in self._names))
        self.outputs = base.outputs if base else outputs
        self.evaluation_type = base.evaluation_type if base else Evaluation
        self.takes_logits = bool(base and base.takes_logits)
        self.tokens_per_sample = base.tokens_per_sample if base else None

    @property
    def built_in(self) -> Objective | None:
        return self._base

    @property
    def judged_columns(self) -> int:
        return 1 + len(self.metrics) + (self._base.judged_columns if self._base else 0)

    def misfit(self, shape: Shape) -> str | None:
        return self._base.misfit(shape) if self._base else None

    def terms(self, examples: int, batch: Callable[[], Fields]) -> int:
        return self._base.terms(examples, batch) if self._base else examples

    def targets(self, fields: Fields, total: int) -> Fields:
        return self._base.targets(fields, total) if self._base else {}

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        loss, sums = self._base.build_loss(builder, outputs) if self._base else ("", [])
        own = [outputs[METRIC + name] for name in self._names]
        return outputs[OWN_LOSS] if self._has_loss else loss, own + [sums[n] for n in self._kept]

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return self._base.build_served(builder, outputs) if self._base else {"outputs": outputs}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        """Each example gets its batch's figures, so a split's mean weighs batches by size."""
        count = len(fields[INPUTS])
        base = self._base.judge(outputs, fields) if self._base else np.zeros((count, 0))
        loss = np.full(count, outputs[OWN_LOSS]) if self._has_loss else base[:, 0]
        own = (np.full(count, outputs[METRIC + name]) for name in self._names)
        columns = [loss, *own, *(base[:, 1 + n] for n in self._kept), base]
        return np.column_stack(columns).astype(np.float64)

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> Scores:
        means = judged[:, : 1 + len(self._names)].mean(0).tolist()
        own = dict(zip(("loss", *self._names), means, strict=True))
        if self._base:
            own = own if self._has_loss else {name: own[name] for name in self._names}
            return self._base.scores(self._rows(judged), labels).model_copy(update=own)
        return Scores.model_validate(own | {"samples": len(judged)})

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        if self._base:
            return self._base.predictions(self._rows(judged))
        return judged[:, 0].astype(np.float32)

    def mistakes(self, judged: np.ndarray, labels: np.ndarray, count: int) -> tuple[Mistake, ...]:
        return self._base.mistakes(self._rows(judged), labels, count) if self._base else ()

    def _rows(self, judged: np.ndarray) -> np.ndarray:
        return judged[:, 1 + len(self.metrics) :]
