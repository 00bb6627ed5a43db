"""Name the likeliest classes of new images."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crosstrain.data.prepared import MANIFEST, images_file
from crosstrain.data.unlabelled import read_unlabelled
from crosstrain.data.writing import write_array
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk
from crosstrain.inference.launching import Launch, scratch_folder
from crosstrain.inference.trained import TrainedModel
from crosstrain.objectives.classification import log_probabilities
from crosstrain.stages.predict import PredictJob
from crosstrain.tables import in_columns, to_csv

COLUMNS = ("input", "rank", "class", "probability")


class Prediction(NamedTuple):
    input: str
    rank: int
    label: str
    probability: float


def predict(model: TrainedModel, paths: list[Path], top: int, launch: Launch) -> list[Prediction]:
    classes = model.manifest.classes
    with scratch_folder() as scratch, explaining_full_disk(scratch):
        model.manifest.write(scratch / MANIFEST)
        examples = read_unlabelled(paths, model.setup.dataset, model.manifest)
        names = _write_examples(examples, images_file(scratch, "test"))
        if not names:
            raise CrosstrainError(f"{paths[0]}: holds no examples")
        output = scratch / "logits.npy"
        np.lib.format.open_memmap(output, "w+", np.float32, (len(names), len(classes)))
        launch.perform(PredictJob, model, scratch, output, scratch)
        predictions = []
        for name, logits in zip(names, np.asarray(np.load(output, mmap_mode="r")), strict=True):
            if not np.isfinite(logits).all():
                raise CrosstrainError(f"{name}: the model's output for it is not finite")
            probabilities = np.exp(log_probabilities(logits[None])[0])
            # A tie goes to the lower class, as it does in an evaluation.
            for rank, label in enumerate(np.argsort(-logits, kind="stable")[:top], 1):
                predictions.append(Prediction(name, rank, classes[label], probabilities[label]))
    return predictions


def _write_examples(examples: Iterable[tuple[str, np.ndarray]], path: Path) -> list[str]:
    names: list[str] = []

    def batches() -> Iterator[np.ndarray]:
        for name, example in examples:
            names.append(name)
            yield example[None]

    write_array(path, batches())
    return names


def as_csv(predictions: list[Prediction]) -> str:
    return to_csv([COLUMNS, *predictions])


def as_table(predictions: list[Prediction]) -> Iterator[str]:
    rows = ((p.input, str(p.rank), p.label, f"{p.probability:.4f}") for p in predictions)
    return in_columns([COLUMNS, *rows], "<><>")
