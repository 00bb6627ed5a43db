"""Write a Paddle state dict in crosstrain's layout. Needs Paddle and safetensors only.

    python from_paddle.py model.pdparams paddle.safetensors

Tensors take their layers' names, so give the study's layers the same ones. A .pdparams file is a
pickle: convert only one that you trust.
"""

import sys

import numpy as np
import paddle
from safetensors.numpy import save_file

ROLES = {"_mean": "running_mean", "_variance": "running_var"}


def convert(state: dict[str, paddle.Tensor]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, tensor in state.items():
        layer, _, role = name.rpartition(".")
        # Only a Linear's weight lies differently: Paddle keeps it as (in, out).
        value = tensor.numpy().T if tensor.ndim == 2 else tensor.numpy()
        # safetensors would write a transposed view's memory as it lies.
        tensors[f"{layer}.{ROLES.get(role, role)}"] = np.ascontiguousarray(value)
    return tensors


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    save_file(convert(paddle.load(sys.argv[1])), sys.argv[2])
