import json
import shutil

import numpy as np
import pytest
from harness.backends import QUICK
from harness.support import REPOSITORY, run
from harness.trained_run import CLASSES, RUN, command, python_of

from crosstrain.bundle import BACKENDS
from crosstrain.cli import main

pytestmark = pytest.mark.xdist_group("trained")

# Each way of loading, at two batch sizes, in an environment that has none of crosstrain.
ALONE = """
import importlib.util, sys
import numpy as np
assert importlib.util.find_spec("crosstrain") is None
{ways}
images = np.load(sys.argv[1])
np.save("answers.npy", [np.concatenate([way(images[:1]), way(images[1:])]) for way in ways])
"""
WAYS = {
    "tensorflow": """
import tensorflow as tf
model = tf.saved_model.load("moved")
ways = [
    lambda x: model(x)["probabilities"],
    lambda x: tf.nn.softmax(model.signatures["serving_default"](inputs=x)["logits"]),
]
""",
    "paddle": """
import paddle
from paddle import inference
model = paddle.jit.load("moved/model")
predictor = inference.create_predictor(
    inference.Config("moved/model.json", "moved/model.pdiparams")
)
assert predictor.get_input_names() == ["inputs"]
good = np.load(sys.argv[1])
for bad in (good.astype("float32") / 255, good[:, 1:], good.transpose(0, 2, 1, 3).copy()):
    try:
        model(paddle.to_tensor(bad))
    except (ValueError, RuntimeError):
        continue
    sys.exit(f"it took {bad.dtype} {bad.shape}")
ways = [
    lambda x: paddle.nn.functional.softmax(model(paddle.to_tensor(x))[0]).numpy(),
    lambda x: predictor.run([paddle.to_tensor(x)])[1].numpy(),
]
""",
    "torch": """
import torch
model = torch.export.load("moved/model.pt2").module()
ways = [lambda x: model(torch.from_numpy(x))["probabilities"].numpy()]
""",
    "jax": """
import jax
model = jax.export.deserialize(bytearray(open("moved/model.jax", "rb").read()))
ways = [lambda x: model.call(x)["probabilities"]]
""",
}


@pytest.mark.parametrize(
    "framework", [pytest.param(b, marks=[] if b in QUICK else pytest.mark.slow) for b in BACKENDS]
)
def test_an_export_predicts_alike_in_its_framework_alone(study, predicted, tmp_path, framework):
    folder = tmp_path / f"exported-{framework}"
    folder.mkdir()
    (folder / "stale").touch()
    earlier = {"framework": "paddle", "classes": [], "files": ["stale"]}
    earlier["input"] = {"dtype": "uint8", "shape": [], "fit": None}
    (folder / "export.json").write_text(json.dumps(earlier))

    done = command("export", study / RUN, "--framework", framework, cwd=tmp_path)
    moved = shutil.move(tmp_path / done.stdout.strip(), tmp_path / "moved")
    [images] = study.glob("results/tiny/data/*/test-images.npy")
    script = ALONE.format(ways=WAYS[framework])
    run([python_of(framework), "-I", "-c", script, images], cwd=tmp_path)

    for predictions in np.load(tmp_path / "answers.npy"):
        np.testing.assert_allclose(predictions, list(predicted.values()), atol=1e-5)
    description = json.loads((moved / "export.json").read_text())
    assert description["format_version"] == 1
    assert description["classes"] == list(CLASSES)
    assert description["input"] == {
        "name": "inputs",
        "dtype": "uint8",
        "shape": [None, 10, 12, 3],
        "fit": "crop",
    }
    assert not (moved / "stale").exists()
    if framework not in QUICK:
        # Their formats would keep a traceback for each operation.
        assert not any(bytes(REPOSITORY) in file.read_bytes() for file in moved.iterdir())


@pytest.mark.parametrize("name", ["thesis.tex", "export.json"])
def test_an_export_never_replaces_the_users_own_files(study, tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    for output in (tmp_path, tmp_path / name):
        assert main(["export", str(study / RUN), "-o", str(output)]) == 1
        assert "choose another" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.slow
def test_an_onnx_export_predicts_alike_in_onnx_runtime_alone(study, predicted, tmp_path):
    command("export", study / RUN, "--format", "onnx", "-o", "moved", cwd=tmp_path)
    ways = """
import onnxruntime
session = onnxruntime.InferenceSession("moved/model.onnx")
ways = [lambda x: session.run(["probabilities"], {"inputs": x})[0]]
"""
    [images] = study.glob("results/tiny/data/*/test-images.npy")
    run([python_of("onnx"), "-I", "-c", ALONE.format(ways=ways), images], cwd=tmp_path)
    np.testing.assert_allclose(
        np.load(tmp_path / "answers.npy")[0], list(predicted.values()), atol=1e-5
    )


def test_a_model_with_no_import_has_no_original(study, tmp_path, capsys):
    assert main(["export", str(study / RUN), "--original", "-o", str(tmp_path / "out")]) == 1
    assert "has no imported layer" in capsys.readouterr().err
