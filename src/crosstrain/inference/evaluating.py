"""Score a trained model on labelled data, and say how it did."""

from collections.abc import Iterator
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.inference.datasets import other_data, own_data
from crosstrain.inference.launching import Launch
from crosstrain.inference.trained import TrainedModel
from crosstrain.objectives.metrics import LOSS
from crosstrain.objectives.objective import Objective
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Evaluation
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.tables import in_columns


def evaluate(model: TrainedModel, source: str | None, launch: Launch) -> Evaluation:
    with launch.scratch_folder() as scratch:
        data = own_data(model, scratch) if source is None else other_data(model, source, scratch)
        launch.perform(EvaluateJob, model, scratch, data=data)
        return model.objective.evaluation_type.read(RunFiles(scratch).evaluation)


def check_destination(model: TrainedModel, path: Path) -> None:
    target = path.resolve()
    files = RunFiles(target.parent)
    owned = (files.record, files.evaluation, files.model, files.steps, files.epochs, files.mistakes)
    if target == model.weights.resolve() or (target in owned and files.record.exists()):
        raise CrosstrainError(f"--json: {path} is one of a run's own files; choose another name")
    if path.exists() and not path.is_file():
        raise CrosstrainError(f"--json: {path} is not a file; name one, or - for stdout")


def describe(evaluation: Evaluation, objective: Objective) -> Iterator[str]:
    metrics = (*objective.reported, LOSS)
    rows = [("split", "samples", *(each.heading or each.title for each in metrics))]
    for split, scores in (("test", evaluation.test), ("validation", evaluation.validation)):
        if scores:
            figures = (f"{scores.value(each.name):.4f}" for each in metrics)
            rows.append((split, str(scores.samples), *figures))
    yield from in_columns(rows, "<>" + ">" * len(metrics))
    for caption, table, alignment in evaluation.breakdowns():
        yield ""
        if caption:
            yield caption
        yield from in_columns(table, alignment)
