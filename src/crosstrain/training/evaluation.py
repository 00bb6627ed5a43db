"""The evaluate stage: score saved weights, and time their predictions."""

import io
import statistics
import time

import numpy as np

from crosstrain import events
from crosstrain.backends.protocol import Network
from crosstrain.data.prepared import Examples, open_split, read_manifest
from crosstrain.files import remove, write_atomically
from crosstrain.study.layout import RunFiles
from crosstrain.study.records import Evaluation, Mistake
from crosstrain.training.inputs import Preprocessing
from crosstrain.training.restoring import restore
from crosstrain.training.scoring import Scorer
from crosstrain.training.work import Assignment, Evaluating

MISTAKES_KEPT = 16
PICTURE_SIDE = 96
TIMING_SECONDS = 0.1


def evaluate(work: Evaluating, assignment: Assignment, rank: int) -> None:
    setup, team, manifest = work.setup, assignment.team(rank), read_manifest(work.data)
    session, network = restore(work, assignment, rank)

    size = setup.experiment.eval_batch_size or setup.experiment.batch_size
    scorer = Scorer(network, Preprocessing.of(setup), size, session, team)
    test = open_split(work.data, "test")
    answers = scorer.answer(test)
    assert answers
    held_out = None
    if manifest.count("validation"):
        held_out = scorer.answer(open_split(work.data, "validation"))
    if rank:
        return

    files, classes = RunFiles(work.output), len(manifest.classes)
    mistakes = answers.worst_mistakes(MISTAKES_KEPT)
    remove(files.mistakes)
    if len(manifest.shape) == 3:
        write_atomically(files.mistakes, _pictures(test, mistakes))
    full = scorer.transform(np.asarray(test.images[:size]))
    Evaluation(
        classes=manifest.classes,
        test=answers.scores(classes),
        validation=held_out.scores(classes) if held_out else None,
        mistakes=mistakes,
        inference_samples_per_s=len(full) / _median_seconds(network, full),
        latency_ms=1000 * _median_seconds(network, full[:1]),
    ).write(files.evaluation)
    events.note(f"test accuracy {answers.accuracy:.4f}, loss {answers.loss:.4f}")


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
