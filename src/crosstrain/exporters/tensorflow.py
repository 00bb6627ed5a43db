"""A SavedModel."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.graph.graph import INPUTS


def save(network: GraphNetwork, outputs: list[str], folder: Path) -> None:
    program, source = network.evaluation(*outputs), network.graph.inputs[INPUTS]

    def serve(inputs: Value) -> dict[str, Value]:
        return program(network.state, [{INPUTS: inputs}])[0][0]

    inputs = tf.TensorSpec((None, *source.shape[1:]), network.ops.dtype(source.dtype), INPUTS)
    module = tf.Module()
    module.weights = list(network.state.values())
    module.__call__ = tf.function(serve, [inputs], autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.__call__)


def load_and_run(folder: Path, outputs: list[str], examples: np.ndarray) -> np.ndarray:
    return tf.saved_model.load(str(folder))(examples)[outputs[0]].numpy()
