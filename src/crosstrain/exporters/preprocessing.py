"""An exported model takes examples as they are stored, so its graph prepares them itself."""

from dataclasses import replace

import numpy as np

from crosstrain.data.roles import graph_input
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS
from crosstrain.graph.operations import DType, order_of
from crosstrain.results.records import Manifest
from crosstrain.training.transforms import Preprocessing

_DTYPES: dict[str, DType] = {"float32": "float", "int32": "int32", "uint8": "uint8", "bool": "bool"}


def served_dtype(manifest: Manifest, role: str) -> str:
    """Whole numbers are int32, but for pixels, since JAX has no 64 bits unless its user says so."""
    source = graph_input(manifest, role)
    if field := manifest.fields.get(manifest.roles.get(role, "")):
        are_pixels = field.dtype == "uint8" and len(field.shape) == 3
    else:
        are_pixels = role == INPUTS and manifest.dtype == "uint8"
    return "uint8" if are_pixels else {"float": "float32", "int": "int32"}.get(source.dtype, "bool")


def preprocessed(
    builder: Builder, preprocessing: Preprocessing, manifest: Manifest, role: str
) -> str:
    source, dtype = graph_input(manifest, role), served_dtype(manifest, role)
    x, shape = builder.declare(replace(source, dtype=_DTYPES[dtype])), source.shape
    if _DTYPES[dtype] != source.dtype:
        x = builder.cast(x, dtype=source.dtype)
    if source.kind == "image" and dtype == "uint8":
        x = builder.divide(x, builder.constant([255.0]))
    if role != INPUTS or source.dtype != "float" or preprocessing.as_stored or len(shape) == 1:
        return x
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
