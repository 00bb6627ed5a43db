"""Score a network on a split, counting every example once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crosstrain.backends.api import Network, ProcessGroup, Session, share_of
from crosstrain.data.prepared import Examples
from crosstrain.results.records import Mistake, Scores
from crosstrain.training.batches import Transform, ahead


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@dataclass(frozen=True)
class Predictions:
    """One entry for each example."""

    labels: np.ndarray
    losses: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    in_top5: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def accuracy(self) -> float:
        return float((self.predicted == self.labels).mean())

    def scores(self, classes: int) -> Scores:
        totals = np.bincount(self.labels, minlength=classes)
        right = np.bincount(self.labels[self.predicted == self.labels], minlength=classes)
        per_class = [
            r / t if t else None for r, t in zip(right.tolist(), totals.tolist(), strict=True)
        ]
        cells, counts = np.unique(self.labels * classes + self.predicted, return_counts=True)
        return Scores(
            samples=len(self.labels),
            loss=self.loss,
            accuracy=self.accuracy,
            top5=float(self.in_top5.mean()),
            balanced_accuracy=float(np.mean([each for each in per_class if each is not None])),
            per_class_accuracy=tuple(per_class),
            confusion=np.stack([*divmod(cells, classes), counts], 1).tolist(),
        )

    def worst_mistakes(self, count: int) -> tuple[Mistake, ...]:
        wrong = np.flatnonzero(self.predicted != self.labels)
        return tuple(
            Mistake(
                index=int(index),
                label=int(self.labels[index]),
                predicted=int(self.predicted[index]),
                confidence=float(self.confidence[index]),
            )
            for index in wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]
        )


@dataclass(frozen=True)
class Scorer:
    network: Network
    transform: Transform
    batch_size: int
    session: Session
    process_group: ProcessGroup

    def answer(
        self, examples: Examples, stop: Callable[[], bool] = lambda: False
    ) -> Predictions | None:
        """Each worker predicts its share. None if any of them was told to stop first."""
        share = share_of(len(examples), self.process_group.rank, self.process_group.size)
        starts = range(share.start, share.stop, self.batch_size)
        batches = [slice(start, min(start + self.batch_size, share.stop)) for start in starts]
        labels = np.asarray(examples.labels)
        # The last column carries the wish to stop.
        table = np.zeros((4, len(examples) + 1))
        inputs = ahead(lambda rows: self.transform(np.asarray(examples.images[rows])), batches)
        for rows, batch in zip(batches, inputs, strict=True):
            if stop():
                table[0, -1] = 1
                break
            table[:, rows] = _judge(self.network.predict(batch), labels[rows])
        table = self.session.total(table)
        if table[0, -1]:
            return None
        losses, predicted, confidence, in_top5 = table[:, :-1]
        return Predictions(labels, losses, predicted.astype(np.int64), confidence, in_top5)


def _judge(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logs = log_probabilities(logits)
    # A stable sort gives a tie to the lower class, so that equal logits are no free success.
    ranking = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    in_top5 = (ranking == labels[:, None]).any(1)
    losses = -logs[np.arange(len(labels)), labels]
    return np.stack([losses, ranking[:, 0], np.exp(logs.max(1)), in_top5])
