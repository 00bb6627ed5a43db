"""The worker behind `crosstrain export`."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

import numpy as np

from crosstrain.backends import load_part
from crosstrain.backends.serving import Exporter, InputSpec
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.stages.restoring import restore
from crosstrain.training.transforms import Preprocessing

TOLERANCE = 1e-3
"""Of the largest logit. Rounding stays far below it, and a wrong layer or layout far above."""


class ExportJob(WorkerJob):
    """Its `data` holds only a manifest."""

    stage: Literal["export"] = "export"
    weights: Path
    output: Path
    """The folder for the framework's files."""


def run(job: ExportJob, worker_spec: WorkerSpec, rank: int) -> None:
    _, network = restore(job, job.weights, worker_spec, rank)
    preprocessing = Preprocessing.of(job.setup)
    input_spec = _input_spec(preprocessing, read_manifest(job.data).shape)
    examples = (
        np.random.default_rng(0).integers(0, 256, (3, *input_spec.shape)).astype(input_spec.dtype)
    )
    expected = network.predict(preprocessing(examples))

    exporter = cast(Exporter, load_part(job.framework.backend, "export"))
    exporter.save(network, input_spec, job.output)
    error = np.abs(exporter.load_and_run(job.output, examples) - expected).max()
    if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
        raise CrosstrainError(
            f"the exported model's logits differ from the trained one's by {error:.3g}, so nothing "
            "was written; try the other --framework"
        )


def _input_spec(preprocessing: Preprocessing, shape: tuple[int, ...]) -> InputSpec:
    is_image, resizing = len(shape) == 3, None
    if size := preprocessing.options.size:
        rows, columns = (_resizing(preprocessing, shape[axis], size[axis]) for axis in (0, 1))
        resizing = rows, columns
    return InputSpec(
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
