"""The example's steps as the docs give them, against the original models' own outputs."""

import json
import shutil

import numpy as np
import pytest
from harness.support import REPOSITORY, run, snakemake, write_npz, write_study
from harness.trained_run import python_of
from ruamel.yaml import YAML
from safetensors.numpy import load_file
from scipy.special import log_softmax

pytestmark = pytest.mark.xdist_group("own-weights")

# Fresh biases and statistics are all 0 or 1, which would hide a mix-up among them.
SCRIPT = """
import runpy, sys
import numpy as np
rng = np.random.default_rng(0)
images = np.load("data.npz")["x_test"].astype("float32") / 255
{own_steps}
np.save("{source}.npy", logits)
sys.argv = ["", file, "{source}.safetensors"]
runpy.run_path("from_{source}.py", run_name="__main__")
"""
OWN_STEPS = {
    "keras": """
from keras_model import model
model.set_weights(
    [rng.uniform(0.01, 1, w.shape) if w.ndim == 1 else 2 * w for w in model.get_weights()]
)
model.save(file := "model.keras")
logits = model(images).numpy()
""",
    "paddle": """
import paddle
from paddle_model import model
for w in model.state_dict().values():
    values = rng.uniform(0.01, 1, w.shape) if w.ndim == 1 else rng.normal(0, 0.2, w.shape)
    w.set_value(values.astype("float32"))
paddle.save(model.state_dict(), file := "model.pdparams")
model.eval()
logits = model(paddle.to_tensor(images.transpose(0, 3, 1, 2))).numpy()
""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "example"
    shutil.copytree(REPOSITORY / "examples/own-weights", folder)
    write_npz(folder / "data.npz", train=20, test=30, shape=(28, 28, 1), classes=10)
    for source, backend in (("keras", "tensorflow"), ("paddle", "paddle")):
        script = SCRIPT.format(source=source, own_steps=OWN_STEPS[source])
        run([python_of(backend), "-c", script], cwd=folder)
    study = YAML(typ="safe").load(folder / "study.yaml")
    study |= {"frameworks": ["paddle"], "datasets": {"clothes": {"npz": "data.npz"}}}
    write_study(folder, study)
    snakemake(folder, "--until", "evaluate")
    return folder


@pytest.mark.parametrize("source", OWN_STEPS)
def test_converted_weights_score_as_the_original_model_does(folder, source):
    logits, labels = np.load(folder / f"{source}.npy"), np.load(folder / "data.npz")["y_test"]
    file = folder / f"results/own-weights/runs/from-{source}/paddle/seed0/evaluation.json"
    scores = json.loads(file.read_text())["test"]

    losses = -log_softmax(logits.astype(float), 1)[np.arange(30), labels]
    assert scores["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert scores["accuracy"] == (logits.argmax(1) == labels).mean()
    assert scores["top5"] == (np.argsort(-logits)[:, :5] == labels[:, None]).any(1).mean()


def test_a_study_with_no_epochs_leaves_the_weights_as_they_are(folder):
    given = load_file(folder / "keras.safetensors")
    left = load_file(folder / "results/own-weights/runs/from-keras/paddle/seed0/model.safetensors")
    np.testing.assert_equal(left, given)
