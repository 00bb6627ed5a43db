"""A serialised `jax.export.Exported`, with its weights inside: model.jax."""

from pathlib import Path

import jax
import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.graph.graph import INPUTS


def save(network: GraphNetwork, outputs: list[str], folder: Path) -> None:
    program, source = network.evaluation(*outputs), network.graph.inputs[INPUTS]

    def serve(inputs: Value) -> dict[str, Value]:
        return program(network.state, [{INPUTS: inputs}])[0][0]

    shape = (*jax.export.symbolic_shape("batch"), *source.shape[1:])
    inputs = jax.ShapeDtypeStruct(shape, network.ops.dtype(source.dtype))
    # Its users will not have turned float64 on, and a traceback would name this machine's files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    with jax.enable_x64(False):
        exported = jax.export.export(jax.jit(serve), platforms=("cpu", "cuda"))(inputs)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.jax").write_bytes(exported.serialize())


def load_and_run(folder: Path, outputs: list[str], examples: np.ndarray) -> np.ndarray:
    with jax.enable_x64(False):
        exported = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
        return np.asarray(exported.call(examples)[outputs[0]])
