import json
import pickle

import numpy as np
import pytest
from harness.support import tiny_study, write_npz, write_study
from safetensors.numpy import save

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Init, Parameter
from crosstrain.models.weights import read_weights, write_tensors
from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import load_study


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


def test_bfloat16_weights_are_widened_exactly(tmp_path):
    values = np.array([[1.5, -(2.0**100)], [0.0, 2.0**-100]], np.float32)
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    halves = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    (file := tmp_path / "w.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + halves
    )
    wanted = Parameter("w", (2, 2), "weight", Init("constant", 0), "layer", True)
    np.testing.assert_array_equal(read_weights(file, [wanted])["w"], values, strict=True)


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("w.pth", b"PK\3\4", "a PyTorch pickle"),
        ("w.pt", pickle.dumps(0, 2), "safetensors.torch.save_file"),
        ("w.pdparams", pickle.dumps({}, 4), "a Paddle pickle"),
        ("w.h5", b"\x89HDF\r\n\x1a\n", "keras: {file:"),
        ("w.keras", b"PK\3\4", "a Keras file"),
        ("w.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_weights_of_another_kind_are_named_while_planning(
    tmp_path, monkeypatch, name, start, words
):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz")
    (tmp_path / name).write_bytes(start + bytes(40))
    with pytest.raises(
        CrosstrainError, match=f"base.weights: {name}: this is .*{words.removeprefix('a ')}"
    ):
        Plan(load_study(write_study(tmp_path, tiny_study(weights=name))), command="")
