"""An imported model through the command line: reruns, errors, and the way back."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness.support import (
    REPOSITORY,
    crosstrain,
    read_rows,
    run,
    shared,
    tiny_study,
    trained,
    write_npz,
    write_study,
)
from harness.trained_run import python_of
from safetensors.numpy import load_file

from crosstrain.cli import main
from crosstrain.models.pretrained import HUB_WEIGHTS

ORIGINALS = Path(__file__).with_name("originals")
MODEL = """
from paddle import nn
from sizes import WIDTH

def make(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
"""
RUN = "results/tiny/runs/base/paddle/seed0"


def write(folder, call="model.py:make", kind="paddle", shape=(8, 8, 1), **experiment):
    write_npz(folder / "data.npz", shape=shape)
    layers = [{kind: {"call": call, "args": {"classes": "classes"}}}]
    return write_study(folder, tiny_study(layers=layers, **experiment))


def invoke(folder, *options, **how):
    return crosstrain("run", "study.yaml", "--cores", "2", *options, cwd=folder, **how).stdout


@pytest.mark.slow
def test_the_original_contends_and_an_edit_made_while_timing_was_off_times_it_again(tmp_path):
    write(tmp_path, execution={"preset": "stock", "threads": 1})
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("WIDTH = 8\n")
    timed = ("--set", "timing={budget: 0.1}")
    assert "the model's own code" in invoke(tmp_path, *timed)
    rows = read_rows(tmp_path / "results/tiny/timing.csv")
    assert {row["framework"] for row in rows} == {"paddle", "original"}
    assert "launches and" not in invoke(
        tmp_path, *timed, "--set", "seeds=[0, 1]", "--until", "timing"
    )

    (tmp_path / "sizes.py").write_text("WIDTH = 5\n")
    invoke(tmp_path, "--until", "model")
    assert re.search(r"(?m)^timing ", invoke(tmp_path, *timed, "--dry-run"))


@pytest.mark.slow
def test_an_edit_imports_again_and_retrains_only_if_the_model_changed(tmp_path):
    write(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("WIDTH = 8\n")
    assert trained(invoke(tmp_path)) == {"base/paddle/seed0"}
    rows = read_rows(tmp_path / "results/tiny/parity.csv")
    assert {(row["reference"], row["ok"]) for row in rows} == {("original", "true")}
    assert "The import is proven" in (tmp_path / "results/tiny/report.html").read_text()
    assert "matches its original" not in invoke(tmp_path).partition("The import")[0]
    record = (tmp_path / RUN / "run.json").read_bytes()

    (tmp_path / "sizes.py").write_text("WIDTH = 4 + 4\n")
    output = invoke(tmp_path, "--set", "seeds=[0, 1]")
    assert "model net: it matches its original" in output
    assert trained(output) == {"base/paddle/seed1"}
    assert (tmp_path / RUN / "run.json").read_bytes() == record

    (tmp_path / "sizes.py").write_text("WIDTH = 5\n")
    assert trained(invoke(tmp_path)) == {"base/paddle/seed0"}
    assert json.loads((tmp_path / RUN / "run.json").read_text())["parameters"] == 65 * 5 + 6 * 3
    assert "  3 " in crosstrain("inspect", "study.yaml", cwd=tmp_path).stdout
    assert not list(tmp_path.rglob("__pycache__"))

    # A checkpoint works alone, with neither the study nor the model's code.
    *_, newest = sorted(
        tmp_path.rglob("seed0/*/step-*.safetensors"), key=lambda f: f.stat().st_mtime
    )
    alone = shutil.move(newest, tmp_path / "alone.safetensors")
    shutil.rmtree(tmp_path / "results")
    (tmp_path / "model.py").unlink()
    assert "accuracy" in crosstrain("evaluate", alone, "--data", "data.npz", cwd=tmp_path).stdout


def test_an_error_in_the_users_code_shows_their_traceback_and_none_of_ours(tmp_path):
    write(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("\nWIDTH = 1 / 0\n")
    output = invoke(tmp_path, succeeds=False)
    assert "models.net.layers[0]: the model's own code failed" in output
    assert 'File "model.py", line 3' in output
    assert 'File "sizes.py", line 2' in output
    assert "ZeroDivisionError" in output
    assert "crosstrain/stages" not in output


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"torch": {"call": "model.py"}}], 'expected FILE.py:NAME or module:NAME, not "model.py"'),
        ([{"keras": {}}], "give call or file"),
        ([{"paddle": {"call": "absent.py:Net"}}], "models.net: absent.py: no such file"),
        (
            [{"keras": {"call": "a:b"}}, {"torch": {"call": "a:b", "name": "other"}}],
            "they must share one framework",
        ),
    ],
)
def test_a_wrong_layer_is_refused_before_any_job(tmp_path, layers, message):
    write_npz(tmp_path / "data.npz")
    write_study(tmp_path, tiny_study(layers=layers))
    assert message in invoke(tmp_path, "--dry-run", succeeds=False)


# Each loads the trained weights into the user's own class, with nothing of crosstrain.
BACK = {
    "keras": """
import in_keras
model = in_keras.branches(3)
model.load_weights("exported-original/backbone.weights.h5")
found = model(images / 255).numpy()
""",
    "paddle": """
import in_paddle, paddle
model = in_paddle.Branches(3)
assert model.set_state_dict(paddle.load("exported-original/backbone.pdparams")) == ([], [])
model.eval()
found = model(paddle.to_tensor(images.transpose(0, 3, 1, 2) / 255, "float32")).numpy()
""",
    "torch": """
import in_torch, safetensors.torch, torch
model = in_torch.Branches(3).eval()
model.load_state_dict(safetensors.torch.load_file("exported-original/backbone.safetensors"))
found = model(torch.tensor(images).permute(0, 3, 1, 2) / 255).exp().detach().numpy()
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession("exported-onnx/model.onnx")
found = session.run(["probabilities"], {"inputs": images})[0]
""",
}


def probabilities(folder, kind, environment):
    start = "import numpy as np\nimages = np.load('data.npz')['x_test']"
    script = f"{start}{BACK[kind]}np.save('found', found)"
    run([python_of(environment), "-c", script], cwd=folder)
    return np.load(folder / "found.npy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "own", "trainer"),
    [
        ("keras", "branches", "tensorflow", "paddle"),
        ("paddle", "Branches", "paddle", "torch"),
        ("torch", "Branches", "torch", "paddle"),
    ],
)
def test_weights_that_another_framework_trained_go_back_to_the_users_class(
    tmp_path, monkeypatch, kind, name, own, trainer
):
    shutil.copy(ORIGINALS / f"in_{kind}.py", tmp_path)
    options = {"frameworks": [trainer], "distribute": {"workers": 2 if kind == "torch" else 1}}
    write(tmp_path, f"in_{kind}.py:{name}", kind, (8, 8, 3), **options)
    invoke(tmp_path, "--until", "evaluate")
    folder = tmp_path / RUN.replace("paddle", trainer)
    monkeypatch.chdir(tmp_path)
    assert (
        main(["export", str(folder), "--original"])
        == main(["export", str(folder), "--format", "onnx"])
        == 0
    )
    labels = np.load(tmp_path / "data.npz")["y_test"]
    expected = json.loads((folder / "evaluation.json").read_text())["test"]["loss"]
    for found in (probabilities(tmp_path, kind, own), probabilities(tmp_path, "onnx", "onnx")):
        assert -np.log(found[np.arange(len(labels)), labels]).mean() == pytest.approx(
            expected, 1e-4
        )


@pytest.mark.slow
def test_the_tutorial_goes_from_a_model_to_a_verdict_and_back(tmp_path):
    page = (REPOSITORY / "docs/move-a-model.md").read_text()
    (model, back), (study,), commands = (
        re.findall(rf"(?s)```{language}\n(.*?)```", page) for language in ("python", "yaml", "sh")
    )
    (tmp_path / "model.py").write_text(model)
    (tmp_path / "study.yaml").write_text(study)
    lines = "".join(commands).splitlines()
    printed = "".join(crosstrain(*line.split()[1:], cwd=tmp_path).stdout for line in lines)
    assert "The import is proven" in printed
    assert (
        min(float(row["accuracy"]) for row in read_rows(tmp_path / "results/move/runs.csv")) > 0.6
    )
    run([python_of("tensorflow"), "-c", back], cwd=tmp_path)


@pytest.mark.slow
def test_a_pretrained_backbone_is_pinned_takes_its_own_input_and_caches_its_features(tmp_path):
    reference = np.load(shared("reference/resnet-features.npz"))
    images, labels = reference["images"], np.arange(4) % 2
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    layers = [{"timm": {"model": "resnet18", "pretrained": True}}, {"dense": {"units": "classes"}}]
    write_study(tmp_path, tiny_study(layers=layers, freeze=["backbone"], cache_features=True))
    invoke(tmp_path, "--until", "evaluate")
    [record] = tmp_path.glob("results/tiny/data/models/*/import.json")
    pin = json.loads(record.read_text())["pins"]["backbone"]
    assert pin["files"]["model.safetensors"] == HUB_WEIGHTS["resnet18"].sha256
    head = load_file(tmp_path / RUN / "model.safetensors")
    logits = reference["resnet18"] @ head["dense1.weight"].T + head["dense1.bias"]
    expected = (np.logaddexp(*logits.T) - logits[np.arange(4), labels]).mean()
    found = json.loads((tmp_path / RUN / "evaluation.json").read_text())["test"]["loss"]
    assert found == pytest.approx(expected, abs=1e-3)
