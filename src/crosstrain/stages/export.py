"""The worker behind `crosstrain export`."""

from dataclasses import replace
from typing import Literal

import numpy as np

from crosstrain.backends import load_part
from crosstrain.backends.network import GraphNetwork
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, OUTPUTS, Input
from crosstrain.graph.operations import BATCH, order_of
from crosstrain.results.records import Manifest
from crosstrain.stages.job import InferenceJob, WorkerSpec
from crosstrain.training.transforms import Preprocessing

TOLERANCE = 1e-3
"""It is relative to the largest logit. Rounding stays far below, and a wrong layer far above."""


class ExportJob(InferenceJob):
    """Its `data` holds only a manifest, and its `output` is the folder for the files."""

    stage: Literal["export"] = "export"


def run(job: ExportJob, worker: WorkerSpec, rank: int) -> None:
    spec, backend, network = job.restore(worker, rank)
    manifest, preprocessing = read_manifest(job.data), Preprocessing.of(job.setup)
    examples = np.random.default_rng(0).integers(0, 256, (3, *manifest.shape))
    examples = examples.astype(np.uint8 if manifest.has_images else np.float32)
    expected = network.predict(preprocessing(examples))

    builder = Builder()
    names = builder.copy(spec.graph, given={INPUTS: _preprocess(builder, preprocessing, manifest)})
    outputs = spec.objective.build_served(builder, names[spec.graph.outputs[OUTPUTS]])
    served = GraphNetwork(backend, replace(spec, graph=builder.finish(outputs)))
    served.write_state(network.read_state())
    exporter = load_part(job.framework.backend, "export")
    exporter.save(served, list(outputs), job.output)
    error = np.abs(exporter.load_and_run(job.output, list(outputs), examples) - expected).max()
    if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
        raise CrosstrainError(
            f"the exported model's logits differ from the trained one's by {error:.3g}, so nothing "
            "was written; try another --framework"
        )


def _preprocess(builder: Builder, preprocessing: Preprocessing, manifest: Manifest) -> str:
    """An exported model takes examples as they are stored, so it does this for itself."""
    shape = (BATCH, *manifest.shape)
    if manifest.has_images:
        pixels = builder.cast(
            builder.declare(Input(INPUTS, shape, "uint8", "image")), dtype="float"
        )
        x = builder.divide(pixels, builder.constant([255.0]))
    else:
        x = builder.declare(Input(INPUTS, shape, "float", "features"))
    x = builder.subtract(x, builder.constant(preprocessing.mean))
    x = builder.divide(x, builder.constant(preprocessing.std))
    if size := preprocessing.options.size:
        rows, columns = (_resizing(preprocessing, manifest.shape[n], size[n]) for n in (0, 1))
        x = builder.transpose(x, order=order_of("NHWC", "NCHW"))
        x = builder.matmul(builder.constant(rows), builder.matmul(x, builder.constant(columns.T)))
        x = builder.transpose(x, order=order_of("NCHW", "NHWC"))
    return x


def _resizing(preprocessing: Preprocessing, old: int, new: int) -> np.ndarray:
    """Resizing is linear, so what the training's own code makes of an identity is its matrix.

    The frameworks' resize operations each round their sampling points in their own way.
    """
    options = preprocessing.options.model_copy(update={"size": (new, 1)})
    resize = replace(preprocessing, options=options, mean=(0.0,), std=(1.0,))
    identity = 255 * np.eye(old, dtype=np.uint8)[:, :, None, None]
    return np.ascontiguousarray(resize(identity)[:, :, 0, 0].T)
