"""Numbers for each example, learnt by their mean squared error."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import LABELS, OUTPUTS, Fields, Input
from crosstrain.graph.operations import BATCH, Shape
from crosstrain.objectives.metrics import MAE, RMSE, Metric
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Evaluation, Scores
from crosstrain.wording import counted

POINTS_KEPT = 400


class ErrorScores(Scores):
    rmse: float
    mae: float
    points: tuple[tuple[int, float, float], ...]
    """(target, true value, predicted value), for examples spread evenly over the split."""


class ErrorEvaluation(Evaluation):
    test: ErrorScores
    validation: ErrorScores | None = None


@dataclass(frozen=True)
class Regression(Objective):
    outputs: int
    metrics: tuple[Metric, ...] = (RMSE, MAE)
    reported: tuple[Metric, ...] = metrics
    evaluation_type: type[Evaluation] = ErrorEvaluation
    takes_logits: bool = False

    @property
    def judged_columns(self) -> int:
        return 3 + self.outputs

    def misfit(self, shape: Shape) -> str | None:
        fits = (shape or (1,)) == (self.outputs,)
        advice = "end it with `dense: {units: classes}`"
        return None if fits else f"{counted(self.outputs, 'target')}; {advice}"

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        labels = builder.declare(Input(LABELS, (BATCH, self.outputs), "float", "target"))
        weights = builder.declare(Input("weights", (BATCH,), "float", "target"))
        predicted = self.build_served(builder, outputs[OUTPUTS])["predictions"]
        errors = builder.subtract(predicted, labels)
        squared = builder.mean(builder.multiply(errors, errors), axes=(1,))
        absolute = builder.mean(builder.abs(errors), axes=(1,))
        loss = builder.sum(builder.multiply(squared, weights), axes=(0,))
        return loss, [builder.sum(each, axes=(0,)) for each in (squared, absolute)]

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return {"predictions": builder.reshape(outputs, shape=(BATCH, self.outputs))}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        labels = fields[LABELS]
        predicted = outputs[OUTPUTS].reshape(labels.shape).astype(np.float64)
        squared, absolute = (f(predicted - labels).mean(1) for f in (np.square, np.abs))
        return np.column_stack([squared, squared, absolute, predicted])

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> ErrorScores:
        loss, _, mae = judged[:, :3].mean(0).tolist()
        rows = range(0, len(labels), -(-labels.size // POINTS_KEPT))
        return ErrorScores(
            samples=len(labels),
            loss=loss,
            rmse=RMSE.of_mean(loss),
            mae=mae,
            points=tuple(
                (k, float(labels[row, k]), float(judged[row, 3 + k]))
                for row in rows
                for k in range(self.outputs)
            ),
        )

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        return judged[:, 3:].astype(np.float32)
