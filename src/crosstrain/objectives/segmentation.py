"""One class for each pixel, learnt by the cross-entropy of logits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import LABELS, OUTPUTS, Fields, Input
from crosstrain.graph.operations import BATCH, Shape, describe_shape
from crosstrain.objectives.classification import log_probabilities
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import Objective, WholeSplit
from crosstrain.results.records import Evaluation, Manifest, Scores
from crosstrain.study.experiments import Experiment

MIOU = WholeSplit("miou", "mean IoU", True, (0, 1))
DICE = WholeSplit("dice", "Dice", True, (0, 1))
_CLASSES = "pixel_classes"
"""Not LABELS, in which the user's own loss finds the masks as they are stored."""


class MaskScores(Scores):
    miou: float
    dice: float
    pixels: tuple[tuple[int, int, int], ...]
    """For each class, how many pixels are of it, are predicted as it, and are both."""


class MaskEvaluation(Evaluation):
    test: MaskScores
    validation: MaskScores | None = None

    def breakdowns(self) -> Iterator[tuple[str, list[tuple[str, ...]], str]]:
        counts = np.array(self.test.pixels)
        rows: list[tuple[str, ...]] = [
            (name, f"{pixels:,}", *("-" if np.isnan(x) else f"{x:.4f}" for x in overlaps))
            for name, pixels, *overlaps in zip(
                self.classes, counts[:, 0], *_overlaps(*counts.T), strict=True
            )
        ]
        yield "", [("class", "pixels", "IoU", "Dice"), *rows], "<>>>"


def _overlaps(true: np.ndarray, predicted: np.ndarray, both: np.ndarray) -> list[np.ndarray]:
    """Give IoU and Dice, which are NaN for a class that is neither there nor predicted."""
    with np.errstate(invalid="ignore"):
        return [both / (true + predicted - both), 2 * both / (true + predicted)]


@dataclass(frozen=True)
class Segmentation(Objective):
    outputs: int
    area: Shape
    ignore: int | None = None
    smoothing: float = 0.0
    metrics: tuple[Metric, ...] = (MIOU, DICE)
    reported: tuple[Metric, ...] = metrics
    evaluation_type: type[Evaluation] = MaskEvaluation

    @property
    def judged_columns(self) -> int:
        return 3 + 3 * self.outputs

    def misfit(self, shape: Shape) -> str | None:
        if shape == (wanted := (*self.area, self.outputs)):
            return None
        return (
            f"masks of {describe_shape(self.area)} with {self.outputs} classes, which need the "
            f"shape {describe_shape(wanted)}; keep the images' height and width, and end it with "
            "`conv: {filters: classes, kernel: 1}`"
        )

    def labelled(self, masks: np.ndarray) -> np.ndarray:
        return np.ones(masks.shape, bool) if self.ignore is None else masks != self.ignore

    def terms(self, examples: int, batch: Callable[[], Fields]) -> int:
        if self.ignore is None:
            return examples * self.area[0] * self.area[1]
        # A batch with no labelled pixel has a loss of 0, where PyTorch's NaN would end the run.
        return max(1, int(self.labelled(batch()[LABELS]).sum()))

    def targets(self, fields: Fields, total: int) -> Fields:
        labelled = self.labelled(masks := fields[LABELS].reshape(len(fields[LABELS]), -1))
        return {_CLASSES: np.where(labelled, masks, 0), "weights": labelled / total}

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        pixels = (BATCH, self.area[0] * self.area[1])
        classes = builder.declare(Input(_CLASSES, pixels, "int", "target"))
        weights = builder.declare(Input("weights", pixels, "float", "target"))
        logits = builder.reshape(outputs[OUTPUTS], shape=(*pixels, self.outputs))
        losses = builder.cross_entropy(logits, classes, smoothing=self.smoothing)
        loss = builder.sum(builder.multiply(losses, weights), axes=(0, 1))
        return loss, [builder.constant(0.0) for _ in self.metrics]

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return {"logits": outputs, "probabilities": builder.softmax(outputs)}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        rows = np.zeros((len(fields[LABELS]), self.judged_columns))
        # An image at a time, since a whole batch's logits in float64 can take gigabytes.
        for row, logits, mask in zip(rows, outputs[OUTPUTS], fields[LABELS], strict=True):
            if (labelled := self.labelled(mask)).any():
                true, logits = mask[labelled].astype(np.int64), logits[labelled]
                predicted = logits.argmax(1)
                row[0] = -log_probabilities(logits)[np.arange(len(true)), true].mean()
                counted = (true, predicted, true[true == predicted])
                row[3:] = np.concatenate([np.bincount(x, minlength=self.outputs) for x in counted])
        return rows

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> MaskScores:
        pixels = judged[:, 3 : 3 + self.outputs].sum(1)
        totals = judged[:, 3:].sum(0).reshape(3, self.outputs)
        if self.ignore in range(self.outputs):
            totals[:, self.ignore] = 0
        miou, dice = (np.nanmean(x) if pixels.any() else np.nan for x in _overlaps(*totals))
        return MaskScores(
            samples=len(judged),
            loss=float((judged[:, 0] * pixels).sum() / max(1, pixels.sum())),
            miou=float(miou),
            dice=float(dice),
            pixels=totals.T.astype(int).tolist(),
        )

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        """Each image's loss stands for its many answers."""
        return judged[:, 0].astype(np.float32)


def objective_of(experiment: Experiment, manifest: Manifest) -> Segmentation:
    area = manifest.fields[manifest.roles[LABELS]].shape if manifest.roles else manifest.shape[:2]
    if len(manifest.classes) < 2:
        raise CrosstrainError(
            f"datasets.{experiment.dataset}: its masks have only one class, so every model would "
            "score 100%; number the classes 0, 1, 2 and so on, and keep 255 for unlabelled pixels"
        )
    return Segmentation(len(manifest.classes), area, manifest.ignore, experiment.label_smoothing)
