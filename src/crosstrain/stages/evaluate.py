"""The evaluate stage: score saved weights, and time their predictions."""

import io
import statistics
import time
from pathlib import Path
from typing import Literal

import numpy as np

from crosstrain import events
from crosstrain.backends.api import Network
from crosstrain.data.prepared import Examples, open_split, read_manifest
from crosstrain.files import remove, write_atomically
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Evaluation, Mistake
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.stages.restoring import restore
from crosstrain.training.scoring import Scorer
from crosstrain.training.transforms import Preprocessing

MISTAKES_KEPT = 16
PICTURE_SIDE = 96
TIMING_SECONDS = 0.1


class EvaluateJob(WorkerJob):
    stage: Literal["evaluate"] = "evaluate"
    weights: Path
    output: Path
    """The folder for the scores."""


def run(job: EvaluateJob, worker_spec: WorkerSpec, rank: int) -> None:
    setup, process_group, manifest = (
        job.setup,
        worker_spec.process_group(rank),
        read_manifest(job.data),
    )
    session, network = restore(job, job.weights, worker_spec, rank)

    size = setup.experiment.eval_batch_size or setup.experiment.batch_size
    scorer = Scorer(network, Preprocessing.of(setup), size, session, process_group)
    test = open_split(job.data, "test")
    predictions = scorer.answer(test)
    assert predictions
    held_out = None
    if manifest.count("validation"):
        held_out = scorer.answer(open_split(job.data, "validation"))
    if rank:
        return

    files, classes = RunFiles(job.output), len(manifest.classes)
    mistakes = predictions.worst_mistakes(MISTAKES_KEPT)
    remove(files.mistakes)
    if len(manifest.shape) == 3:
        write_atomically(files.mistakes, _pictures(test, mistakes))
    full = scorer.transform(np.asarray(test.images[:size]))
    Evaluation(
        classes=manifest.classes,
        test=predictions.scores(classes),
        validation=held_out.scores(classes) if held_out else None,
        mistakes=mistakes,
        inference_samples_per_s=len(full) / _median_seconds(network, full),
        latency_ms=1000 * _median_seconds(network, full[:1]),
    ).write(files.evaluation)
    events.note(f"test accuracy {predictions.accuracy:.4f}, loss {predictions.loss:.4f}")


def _median_seconds(network: Network, inputs: np.ndarray) -> float:
    """Of at least three calls. The median passes over the first, which may meet a new shape."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < TIMING_SECONDS:
        start = time.perf_counter()
        network.predict(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _pictures(examples: Examples, mistakes: tuple[Mistake, ...]) -> bytes:
    stride = -(-max(examples.images.shape[1:3]) // PICTURE_SIDE)
    file = io.BytesIO()
    np.save(file, examples.images[[each.index for each in mistakes], ::stride, ::stride])
    return file.getvalue()
