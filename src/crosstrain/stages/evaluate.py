"""The evaluate stage: score saved weights, and time their predictions."""

import io
import statistics
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.backends.api import Network
from crosstrain.data.mask_pictures import (
    MASKS_SHOWN,
    as_picture,
    coloured,
    mask_classes,
    predicted_mask,
    spread,
)
from crosstrain.data.prepared import Examples, as_bytes
from crosstrain.errors import CrosstrainError
from crosstrain.files import remove, write_atomically
from crosstrain.graph.graph import INPUTS, LABELS, OUTPUTS, Fields
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, WorkerSpec
from crosstrain.objectives.classification import Classification
from crosstrain.objectives.language_model import SAMPLE_TEMPERATURE, LanguageModel
from crosstrain.objectives.objective import Objective
from crosstrain.results.diverged import mark_if_diverged
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Evaluation, Manifest, Mistake, Sample
from crosstrain.stages.restored import InferenceJob
from crosstrain.training.batches import Transform
from crosstrain.training.ids import check_ids
from crosstrain.training.scoring import Scorer
from crosstrain.training.transforms import Preprocessing

MISTAKES_KEPT = 16
PICTURE_SIDE = 96
MASK_SIDE = 192
TIMING_SECONDS = 0.1


class EvaluateJob(InferenceJob):
    """Score a model into the folder `output`."""

    stage = "evaluate"
    is_sharded = True

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        spec, backend, network = self.restore(worker, rank)
        manifest, objective = self.manifest, spec.objective
        size = self.config.experiment.scoring_batch_size
        transform = Preprocessing.of(self.config, spec.graph.normalisation)
        scorer = Scorer(backend, network, objective, transform, size)
        splits = {s: self.examples(s) for s in ("test", "validation") if manifest.count(s)}
        check_ids(
            spec.graph, self.data, manifest, transform, lambda: network.read_state().weights, splits
        )
        judged = {split: np.asarray(scorer.judge(examples)) for split, examples in splits.items()}
        if rank:
            return

        files, test = RunFiles(self.output), splits["test"]
        labels = {s: np.asarray(each.fields.get(LABELS, ())) for s, each in splits.items()}
        scores = {s: objective.scores(judged[s], labels[s]) for s in splits}
        mistakes = objective.mistakes(judged["test"], labels["test"], MISTAKES_KEPT)
        remove(files.mistakes)
        if masks := _masks(manifest, network, test, transform):
            write_atomically(files.mistakes, _as_npy(np.array(masks)))
        elif manifest.has_images and isinstance(objective.built_in, Classification):
            write_atomically(files.mistakes, _pictures(test, mistakes))
        write_atomically(files.predictions, _as_npy(objective.predictions(judged["test"])))
        full, one = (test.rows(slice(count), transform) for count in (size, 1))
        Evaluation(
            classes=manifest.classes,
            test=scores["test"],
            validation=scores.get("validation"),
            mistakes=mistakes,
            sample=_sample(objective.built_in, network, test),
            inference_samples_per_s=len(full[INPUTS]) / _median_seconds(network, full),
            latency_ms=1000 * _median_seconds(network, one),
        ).write(files.evaluation)
        lead, found = objective.lead, scores["test"]
        events.status(f"test {lead.title} {found.value(lead.name):.4f}, loss {found.loss:.4f}")

    def run(self, placement: Placement) -> list[Path]:
        files = RunFiles(self.output)
        if not mark_if_diverged(files, files.evaluation):
            run_group(self, placement)
        return list(filter(Path.exists, (files.evaluation, files.mistakes, files.predictions)))


def _sample(objective: Objective | None, network: Network, test: Examples) -> Sample | None:
    """Continue the start of the test split. A large vocabulary's tokens are longer, and slower."""
    if not isinstance(objective, LanguageModel):
        return None
    count = min(3 * objective.tokens_per_sample, 200 if objective.outputs <= 256 else 40)
    prompt = tuple(test.inputs[0, : count // 5 + 1].tolist())
    with suppress(CrosstrainError):
        tokens = objective.continuation(network.predict, prompt, count, SAMPLE_TEMPERATURE, 0)
        return Sample(prompt=prompt, continuation=tokens)
    return None


def _median_seconds(network: Network, fields: Fields) -> float:
    """Time three calls or more. The median passes over the first, which may meet a new shape."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < TIMING_SECONDS:
        start = time.perf_counter()
        network.predict(fields)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _pictures(examples: Examples, mistakes: tuple[Mistake, ...]) -> bytes:
    stride = -(-max(examples.inputs.shape[1:3]) // PICTURE_SIDE)
    pictures = examples.inputs[[each.index for each in mistakes], ::stride, ::stride]
    return _as_npy(as_bytes(pictures))


def _masks(
    manifest: Manifest, network: Network, test: Examples, transform: Transform
) -> list[list[np.ndarray]]:
    """Draw a few inputs with their true and predicted masks, under the user's own loss too."""
    classes, rows = len(mask_classes(manifest)), []
    for index in spread(len(test), MASKS_SHOWN) if classes else ():
        true, fields = test.labels[index], test.rows(slice(index, index + 1), transform)
        if (image := as_picture(test.inputs[index], true.shape)) is None:
            return []
        outputs = network.predict(fields).get(OUTPUTS, np.zeros(1))
        if (predicted := predicted_mask(outputs[0], true.shape, classes)) is None:
            return []
        pictures = image, coloured(true, classes, manifest.ignore), coloured(predicted, classes)
        stride = -(-max(true.shape) // MASK_SIDE)
        rows.append([each[::stride, ::stride] for each in pictures])
    return rows


def _as_npy(values: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()
