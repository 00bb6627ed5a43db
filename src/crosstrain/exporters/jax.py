"""A serialised `jax.export.Exported`, with its weights inside: model.jax."""

from pathlib import Path

import jax
import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.exporters.signature import Names


def save(network: GraphNetwork, inputs: Names, outputs: list[str], folder: Path) -> None:
    program, (batch,) = network.evaluation(*outputs), jax.export.symbolic_shape("batch")

    def serve(*xs: Value) -> dict[str, Value]:
        return program(network.state, [dict(zip(inputs, xs, strict=True))])[0][0]

    specs = [
        jax.ShapeDtypeStruct((batch, *each.shape[1:]), network.ops.dtype(each.dtype))
        for each in map(network.graph.inputs.__getitem__, inputs)
    ]
    # Its users will not have turned float64 on, and a traceback would name this machine's files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with jax.enable_x64(False):
        exported = jax.export.export(jax.jit(serve), platforms=("cpu", "cuda"))(*specs)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.jax").write_bytes(exported.serialize())


def load_and_run(folder: Path, outputs: list[str], *examples: np.ndarray) -> list[np.ndarray]:
    with jax.enable_x64(False):
        exported = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        results = exported.call(*examples)
        return [np.asarray(results[name]) for name in outputs]
