import numpy as np
from safetensors.numpy import save

from crosstrain.models.weights import write_tensors


def test_the_bytes_are_those_that_the_safetensors_library_writes(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 5, 2))
    tensors = {
        "z": values,
        "b.weight": values.astype(np.float32).T,
        "a.名:m": values.astype(np.float32)[::2],
        "half": values.astype(np.float16),
        "empty": np.zeros((0, 4)),
    }
    metadata = {"header": '{"name": "é\\n"}'}
    write_tensors(tmp_path / "file", tensors, metadata)
    expected = save({name: value.copy() for name, value in tensors.items()}, metadata)
    assert (tmp_path / "file").read_bytes() == expected
