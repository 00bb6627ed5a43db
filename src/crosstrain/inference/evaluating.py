"""Score a trained model on labelled data, and say how it did."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.inference.datasets import other_data, own_data
from crosstrain.inference.launching import Launch, scratch_folder
from crosstrain.inference.trained import TrainedModel
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Evaluation, Scores
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.tables import in_columns

# With more classes than this a matrix cannot be read, so its largest cells are listed instead.
WIDEST_MATRIX = 30


def evaluate(model: TrainedModel, source: str | None, launch: Launch) -> Evaluation:
    with scratch_folder() as scratch:
        data = own_data(model, scratch) if source is None else other_data(model, source, scratch)
        launch.perform(EvaluateJob, model, data, scratch, scratch)
        return Evaluation.read(RunFiles(scratch).evaluation)


def check_destination(model: TrainedModel, path: Path) -> None:
    target = path.resolve()
    files = RunFiles(target.parent)
    owned = (files.record, files.evaluation, files.model, files.steps, files.epochs, files.mistakes)
    if target == model.weights.resolve() or (target in owned and files.record.exists()):
        raise CrosstrainError(f"--json: {path} is one of a run's own files; choose another name")
    if path.exists() and not path.is_file():
        raise CrosstrainError(f"--json: {path} is not a file; name one, or - for stdout")


def describe(evaluation: Evaluation) -> Iterator[str]:
    splits = {"test": evaluation.test, "validation": evaluation.validation}
    rows: list[tuple[str, ...]] = [("split", "samples", "top-1", "top-5", "balanced", "loss")]
    for split, scores in splits.items():
        if scores:
            figures = (scores.accuracy, scores.top5, scores.balanced_accuracy, scores.loss)
            rows.append((split, str(scores.samples), *(f"{each:.4f}" for each in figures)))
    yield from in_columns(rows, "<>>>>>")
    yield ""
    yield from _per_class(evaluation.classes, evaluation.test)
    yield ""
    yield from _confusion(evaluation.classes, evaluation.test)


def _per_class(classes: tuple[str, ...], scores: Scores) -> Iterator[str]:
    totals: Counter[int] = Counter()
    for label, _, count in scores.confusion:
        totals[label] += count
    rows = [
        (name, str(totals[label]), "-" if accuracy is None else f"{accuracy:.4f}")
        for label, (name, accuracy) in enumerate(
            zip(classes, scores.per_class_accuracy, strict=True)
        )
    ]
    return in_columns([("class", "samples", "accuracy"), *rows], "<>>")


def _confusion(classes: tuple[str, ...], scores: Scores) -> Iterator[str]:
    cells = Counter({(label, predicted): count for label, predicted, count in scores.confusion})
    if len(classes) > WIDEST_MATRIX:
        wrong = [(classes[a], classes[b], str(n)) for (a, b), n in cells.most_common() if a != b]
        yield "the most frequent confusions (--json has the whole matrix)"
        yield from in_columns([("class", "predicted", "samples"), *wrong[:WIDEST_MATRIX]], "<<>")
        return
    labels = range(len(classes))
    rows = [(classes[a], *(str(cells[a, b]) for b in labels)) for a in labels]
    yield "confusion matrix (a row is the true class, a column the predicted one)"
    yield from in_columns([("", *classes), *rows], "<" + ">" * len(classes))
