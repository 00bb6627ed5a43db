"""An exported model takes examples as they are stored, so its graph prepares them itself."""

from dataclasses import replace

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, Input
from crosstrain.graph.operations import BATCH, order_of
from crosstrain.results.records import Manifest
from crosstrain.training.transforms import Preprocessing


def preprocessed(builder: Builder, preprocessing: Preprocessing, manifest: Manifest) -> str:
    shape = (BATCH, *manifest.shape)
    if manifest.vocabulary:
        # JAX has no 64-bit integers unless its user turns them on.
        return builder.cast(builder.declare(Input(INPUTS, shape, "int32", "tokens")), dtype="int")
    if manifest.dtype == "uint8":
        pixels = builder.declare(Input(INPUTS, shape, "uint8", "image"))
        x = builder.divide(builder.cast(pixels, dtype="float"), builder.constant([255.0]))
    else:
        x = builder.declare(Input(INPUTS, shape, "float", manifest.kind))
    # Three equal values also serve for grey images, which broadcasting would make three channels.
    x = builder.subtract(x, builder.constant(preprocessing.mean[: shape[-1]]))
    x = builder.divide(x, builder.constant(preprocessing.std[: shape[-1]]))
    if order := preprocessing.channels:
        x = builder.take(x, builder.constant(order, "int"), axis=3)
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
    resize = replace(preprocessing, options=options, mean=(0.0,), std=(1.0,), channels=None)
    identity = 255 * np.eye(old, dtype=np.uint8)[:, :, None, None]
    return np.ascontiguousarray(resize(identity)[:, :, 0, 0].T)
