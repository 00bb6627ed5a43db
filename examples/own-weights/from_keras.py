"""Write a Keras model's weights in crosstrain's layout. Needs Keras and safetensors only.

    python from_keras.py model.keras keras.safetensors

Tensors take their layers' names, so give the study's layers the same ones.
"""

import sys

import keras
import numpy as np
from safetensors.numpy import save_file

ROLES = {
    "kernel": "weight",
    "gamma": "weight",
    "bias": "bias",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def convert(model: keras.Model) -> dict[str, np.ndarray]:
    tensors = {}
    # Keras flattens by row, column, channel, and crosstrain by channel, row, column. Up to the
    # next dense layer, `order` holds the place in Keras of each of crosstrain's features.
    order = slice(None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.Flatten) and len(layer.input.shape) == 4:
            shape = layer.input.shape[1:]
            order = np.arange(np.prod(shape)).reshape(shape).transpose(2, 0, 1).ravel()
        for variable in layer.weights:
            value = variable.numpy()
            if isinstance(layer, keras.layers.BatchNormalization):
                value = value[order]
            elif type(layer) is keras.layers.Dense:
                value = value[order].T if value.ndim == 2 else value
            elif type(layer) is keras.layers.Conv2D:
                value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value
            elif type(layer) is keras.layers.DepthwiseConv2D:
                if value.ndim == 4:
                    value = value.reshape(*value.shape[:2], 1, -1).transpose(3, 2, 0, 1)
            else:
                sys.exit(f"{layer.name}: crosstrain has no layer like {type(layer).__name__}")
            # safetensors would write a transposed view's memory as it lies.
            tensors[f"{layer.name}.{ROLES[variable.name]}"] = np.ascontiguousarray(value)
        if isinstance(layer, keras.layers.Dense):
            order = slice(None)
    return tensors


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    save_file(convert(keras.models.load_model(sys.argv[1], compile=False)), sys.argv[2])
