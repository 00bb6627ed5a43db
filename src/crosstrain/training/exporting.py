"""The worker behind `crosstrain export`."""

from dataclasses import replace
from typing import cast

import numpy as np

from crosstrain.backends import load_part
from crosstrain.backends.serving import Exporter, Intake
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.training.inputs import Preprocessing
from crosstrain.training.restoring import restore
from crosstrain.training.work import Assignment, Exporting

TOLERANCE = 1e-3
"""Of the largest logit. Rounding stays far below it, and a wrong layer or layout far above."""


def export(work: Exporting, assignment: Assignment, rank: int) -> None:
    _, network = restore(work, assignment, rank)
    preprocessing = Preprocessing.of(work.setup)
    intake = _intake(preprocessing, read_manifest(work.data).shape)
    examples = np.random.default_rng(0).integers(0, 256, (3, *intake.shape)).astype(intake.dtype)
    expected = network.predict(preprocessing(examples))

    exporter = cast(Exporter, load_part(work.framework.backend, "export"))
    exporter.save(network, intake, work.output)
    error = np.abs(exporter.load_and_run(work.output, examples) - expected).max()
    if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
        raise CrosstrainError(
            f"the exported model's logits differ from the trained one's by {error:.3g}, so nothing "
            "was written; try the other --framework"
        )


def _intake(preprocessing: Preprocessing, shape: tuple[int, ...]) -> Intake:
    is_image, resizing = len(shape) == 3, None
    if size := preprocessing.options.size:
        rows, columns = (_resizing(preprocessing, shape[axis], size[axis]) for axis in (0, 1))
        resizing = rows, columns
    return Intake(
        shape,
        "uint8" if is_image else "float32",
        255.0 if is_image else 1.0,
        np.array(preprocessing.mean, np.float32),
        np.array(preprocessing.std, np.float32),
        resizing,
    )


def _resizing(preprocessing: Preprocessing, old: int, new: int) -> np.ndarray:
    """Resizing is linear, so what the training's own code makes of an identity is its matrix.

    The frameworks' resize operations each round their sampling points in their own way.
    """
    options = preprocessing.options.model_copy(update={"size": (new, 1)})
    resize = replace(preprocessing, options=options, mean=(0.0,), std=(1.0,))
    identity = 255 * np.eye(old, dtype=np.uint8)[:, :, None, None]
    return np.ascontiguousarray(resize(identity)[:, :, 0, 0].T)
