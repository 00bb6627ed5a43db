"""Any number of labels for each example, learnt by the binary cross-entropy of logits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import LABELS, OUTPUTS, Fields, Input
from crosstrain.graph.operations import BATCH, Shape
from crosstrain.objectives.classification import OWN_SHARE, PARTNERS
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import Objective, WholeSplit
from crosstrain.results.records import Evaluation, Record, Scores
from crosstrain.wording import counted

MAP = WholeSplit("map", "mAP", True, (0, 1))
F1 = WholeSplit("f1", "F1", True, (0, 1))
MACRO_F1 = WholeSplit("macro_f1", "macro F1", True, (0, 1))
_TARGETS = "label_shares"
"""Not LABELS, in which the user's own metrics find the labels as they are stored."""


class OneLabel(Record):
    positives: int
    average_precision: float | None
    """None where no example has the label."""
    f1: float | None
    """None where no example has the label or is given it."""


class LabelScores(Scores):
    map: float
    f1: float
    """Micro-averaged: from the hits and misses of all labels together."""
    macro_f1: float
    per_label: tuple[OneLabel, ...]


class LabelEvaluation(Evaluation):
    test: LabelScores
    validation: LabelScores | None = None

    def breakdowns(self) -> Iterator[tuple[str, list[tuple[str, ...]], str]]:
        rows: list[tuple[str, ...]] = [("label", "samples", "average precision", "F1")]
        for name, each in zip(self.classes, self.test.per_label, strict=True):
            scores = ("-" if x is None else f"{x:.4f}" for x in (each.average_precision, each.f1))
            rows.append((name, str(each.positives), *scores))
        yield "", rows, "<>>>"


@dataclass(frozen=True)
class MultiLabel(Objective):
    outputs: int
    metrics: tuple[Metric, ...] = (MAP, F1)
    reported: tuple[Metric, ...] = (MAP, F1, MACRO_F1)
    evaluation_type: type[Evaluation] = LabelEvaluation

    @property
    def judged_columns(self) -> int:
        return 3 + self.outputs

    def misfit(self, shape: Shape) -> str | None:
        advice = "end it with `dense: {units: classes}`"
        return None if shape == (self.outputs,) else f"{counted(self.outputs, 'label')}; {advice}"

    def targets(self, fields: Fields, total: int) -> Fields:
        labels = fields[LABELS].astype(np.float64)
        if PARTNERS in fields:
            # The loss is linear in the labels, so mixing those mixes the two losses.
            labels += (fields[PARTNERS] - labels) * (1 - fields[OWN_SHARE][:, None])
        return {_TARGETS: labels, "weights": np.full(len(labels), 1 / total)}

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        logits = outputs[OUTPUTS]
        labels = builder.declare(Input(_TARGETS, (BATCH, self.outputs), "float", "target"))
        weights = builder.declare(Input("weights", (BATCH,), "float", "target"))
        # max(x, 0) - x·y + log(1 + exp(-|x|)). The frameworks' own slopes of max and abs at 0 do
        # not add up to the sigmoid's 1/2, so one comparison chooses the side for both.
        zero = builder.constant(0.0)
        is_positive = builder.cast(builder.less(zero, logits), dtype="float")
        flip = builder.subtract(builder.constant(1.0), builder.add(is_positive, is_positive))
        losses = builder.add(
            builder.multiply(logits, builder.subtract(is_positive, labels)),
            builder.log1p(builder.exp(builder.multiply(logits, flip))),
        )
        weighted = builder.multiply(builder.mean(losses, axes=(1,)), weights)
        return builder.sum(weighted, axes=(0,)), [builder.constant(0.0) for _ in self.metrics]

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return {"logits": outputs, "probabilities": builder.sigmoid(outputs)}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        logits = outputs[OUTPUTS].astype(np.float64)
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp(0, logits) - logits * fields[LABELS]
        return np.column_stack([losses.mean(1), np.zeros((len(logits), 2)), logits])

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> LabelScores:
        logits, has = judged[:, 3:], np.asarray(labels) > 0
        positives, given = has.sum(0), logits > 0
        hits, either = (given & has).sum(0), given.sum(0) + positives
        per_label = tuple(
            OneLabel(
                positives=int(positives[k]),
                average_precision=_average_precision(logits[:, k], has[:, k]),
                f1=2 * hits[k] / either[k] if either[k] else None,
            )
            for k in range(self.outputs)
        )
        return LabelScores(
            samples=len(has),
            loss=float(judged[:, 0].mean()),
            map=_mean([each.average_precision for each in per_label]),
            f1=2 * hits.sum() / max(either.sum(), 1),
            macro_f1=_mean([each.f1 for each in per_label]),
            per_label=per_label,
        )

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        return probabilities(judged[:, 3:]).astype(np.float32)


def probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def _average_precision(logits: np.ndarray, has: np.ndarray) -> float | None:
    """Average the precision at each positive's own logit, so that ties count together."""
    if not has.any():
        return None
    if np.isnan(logits).any():
        return math.nan
    ranked, positives = np.sort(-logits), np.sort(-logits[has])
    found, right = (np.searchsorted(each, positives, side="right") for each in (ranked, positives))
    return float((right / found).mean())


def _mean(values: list[float | None]) -> float:
    return float(np.mean([each for each in values if each is not None] or [0]))
