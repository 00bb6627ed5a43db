"""A SavedModel."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.exporters.signature import Names, with_parameters


def save(network: GraphNetwork, inputs: Names, outputs: list[str], folder: Path) -> None:
    program = network.evaluation(*outputs)

    def serve(*xs: Value) -> dict[str, Value]:
        return program(network.state, [dict(zip(inputs, xs, strict=True))])[0][0]

    sources = {name: network.graph.inputs[role] for role, name in inputs.items()}
    specs = [
        tf.TensorSpec((None, *each.shape[1:]), network.ops.dtype(each.dtype), name)
        for name, each in sources.items()
    ]
    module = tf.Module()
    module.weights = list(network.state.values())
    module.__call__ = tf.function(with_parameters(serve, sources), specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.__call__)


def load_and_run(folder: Path, outputs: list[str], *examples: np.ndarray) -> list[np.ndarray]:
    results = tf.saved_model.load(str(folder))(*examples)
    return [results[name].numpy() for name in outputs]
