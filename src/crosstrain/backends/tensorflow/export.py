"""A SavedModel."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.serving import InputSpec
from crosstrain.backends.tensorflow.network import Network


def save(network: Network, input_spec: InputSpec, folder: Path) -> None:
    def serve(inputs: Value) -> dict[str, Value]:
        x = (tf.cast(inputs, tf.float32) / input_spec.divisor - input_spec.mean) / input_spec.std
        if input_spec.resizing:
            rows, columns = map(tf.constant, input_spec.resizing)
            x = tf.einsum("yh,nhxc->nyxc", rows, tf.einsum("xw,nhwc->nhxc", columns, x))
        logits = network.logits(x, Pass())
        return {"logits": logits, "probabilities": tf.nn.softmax(logits)}

    inputs = tf.TensorSpec((None, *input_spec.shape), input_spec.dtype, "inputs")
    module = tf.Module()
    module.weights = list(network.layers.variables.values())
    module.__call__ = tf.function(serve, [inputs], autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.__call__)


def load_and_run(folder: Path, examples: np.ndarray) -> np.ndarray:
    return tf.saved_model.load(str(folder))(examples)["logits"].numpy()
