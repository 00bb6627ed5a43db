"""One class for each example, learnt by the cross-entropy of logits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import LABELS, OUTPUTS, Fields, Input
from crosstrain.graph.operations import BATCH, Shape
from crosstrain.objectives.metrics import SHARES, Metric
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Evaluation, Mistake, Scores

# With more classes than this a matrix cannot be read, so its largest cells are listed instead.
WIDEST_MATRIX = 30
PARTNERS, OWN_SHARE = "mixup/labels", "mixup/share"
"""Under mixup, the label of the example that each is mixed with, and its own weight in the mix."""


class ClassScores(Scores):
    accuracy: float
    top5: float
    balanced_accuracy: float
    per_class_accuracy: tuple[float | None, ...]
    """None for a class that the split lacks."""
    confusion: tuple[tuple[int, int, int], ...]
    """(true class, predicted class, count), for the cells that are not zero."""


class ClassEvaluation(Evaluation):
    test: ClassScores
    validation: ClassScores | None = None

    def breakdowns(self) -> Iterator[tuple[str, list[tuple[str, ...]], str]]:
        classes, labels = self.classes, range(len(self.classes))
        cells = Counter({(label, guess): count for label, guess, count in self.test.confusion})
        totals: Counter[int] = Counter()
        for (label, _), count in cells.items():
            totals[label] += count
        rows: list[tuple[str, ...]] = [
            (classes[label], str(totals[label]), "-" if share is None else f"{share:.4f}")
            for label, share in zip(labels, self.test.per_class_accuracy, strict=True)
        ]
        yield "", [("class", "samples", "accuracy"), *rows], "<>>"
        if len(classes) > WIDEST_MATRIX:
            rows = [(classes[a], classes[b], str(n)) for (a, b), n in cells.most_common() if a != b]
            caption = "the most frequent confusions (--json has the whole matrix)"
            yield caption, [("class", "predicted", "samples"), *rows[:WIDEST_MATRIX]], "<<>"
        else:
            rows = [(classes[a], *(str(cells[a, b]) for b in labels)) for a in labels]
            caption = "confusion matrix (a row is the true class, a column the predicted one)"
            yield caption, [("", *classes), *rows], "<" + ">" * len(classes)


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@dataclass(frozen=True)
class Classification(Objective):
    outputs: int
    smoothing: float = 0.0
    class_counts: tuple[int, ...] | None = None
    """The training split's counts, where the classes are to weigh the same."""
    target: float | None = None
    mixes: bool = False
    """Whether the loss is mixup's, with a second label for each example."""
    metrics: tuple[Metric, ...] = SHARES[:1]
    reported: tuple[Metric, ...] = SHARES
    evaluation_type: type[Evaluation] = ClassEvaluation
    judged_columns: int = 5

    def misfit(self, shape: Shape) -> str | None:
        advice = "end it with `dense: {units: classes}`"
        return None if shape == (self.outputs,) else f"{self.outputs} classes; {advice}"

    def targets(self, fields: Fields, total: int) -> Fields:
        targets, share = Fields(), fields.get(OWN_SHARE, 1.0)
        for (name, weights_name), part in zip(self._terms, (share, 1 - share), strict=False):
            # Batches that were not mixed, as in an import's proof, have no partners.
            labels = fields.get(name, fields[LABELS])
            weights = np.full(len(labels), 1 / total) * part
            if self.class_counts:
                counts = np.asarray(self.class_counts)
                weights *= counts.sum() / (self.outputs * counts[labels])
            targets |= {name: labels, weights_name: weights}
        return targets

    @property
    def _terms(self) -> list[tuple[str, str]]:
        """Name the labels and the weights of each cross-entropy in the loss."""
        return [(LABELS, "weights"), *([(PARTNERS, "mixup/weights")] if self.mixes else [])]

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        terms = []
        for labels_name, weights_name in self._terms:
            labels = builder.declare(Input(labels_name, (BATCH,), "int", "target"))
            weights = builder.declare(Input(weights_name, (BATCH,), "float", "target"))
            losses = builder.cross_entropy(outputs[OUTPUTS], labels, smoothing=self.smoothing)
            terms.append(builder.sum(builder.multiply(losses, weights), axes=(0,)))
        predicted = builder.argmax(outputs[OUTPUTS], axis=1)
        right = builder.cast(builder.equal(predicted, LABELS), dtype="float")
        return reduce(builder.add, terms), [builder.sum(right, axes=(0,))]

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return {"logits": outputs, "probabilities": builder.softmax(outputs)}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        logs, labels = log_probabilities(logits := outputs[OUTPUTS]), fields[LABELS]
        # A stable sort gives a tie to the lower class, so that equal logits are no free success.
        ranking = np.argsort(-logits, axis=1, kind="stable")[:, :5]
        losses, hits = -logs[np.arange(len(labels)), labels], ranking == labels[:, None]
        return np.stack([losses, hits[:, 0], hits.any(1), ranking[:, 0], np.exp(logs.max(1))], 1)

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> ClassScores:
        losses, right, in_top5, predicted, _ = judged.T
        totals = np.bincount(labels, minlength=self.outputs).tolist()
        hits = np.bincount(labels, right, minlength=self.outputs).tolist()
        per_class = [hit / n if n else None for hit, n in zip(hits, totals, strict=True)]
        cells, counts = np.unique(labels * self.outputs + predicted.astype(int), return_counts=True)
        return ClassScores(
            samples=len(labels),
            loss=float(losses.mean()),
            accuracy=float(right.mean()),
            top5=float(in_top5.mean()),
            balanced_accuracy=float(np.mean([each for each in per_class if each is not None])),
            per_class_accuracy=tuple(per_class),
            confusion=np.stack([*divmod(cells, self.outputs), counts], 1).tolist(),
        )

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        return judged[:, 3].astype(np.int32)

    def mistakes(self, judged: np.ndarray, labels: np.ndarray, count: int) -> tuple[Mistake, ...]:
        losses, right, _, predicted, confidence = judged.T
        wrong = np.flatnonzero(right == 0)
        return tuple(
            Mistake(
                index=int(index),
                label=int(labels[index]),
                predicted=int(predicted[index]),
                confidence=float(confidence[index]),
            )
            for index in wrong[np.argsort(-losses[wrong], kind="stable")[:count]]
        )
