"""An import is made again when anything that the model's code read has changed, and only then."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest
from harness.lab import Lab
from harness.support import crosstrain, tiny_study, trained, write_npz, write_study
from safetensors.numpy import save_file

from crosstrain.files import cache_root, sha256_of
from crosstrain.importers.reads import changes_since
from crosstrain.results.records import ImportRecord

pytestmark = pytest.mark.xdist_group("reads")

SECRET = "hunter2-of-the-hub"
MODEL = """
import glob, json, os, pathlib
import paddle
from safetensors import safe_open
from parts.sizes import WIDTH

try:
    from local_settings import WIDTH
except ImportError:
    pass

def make():
    config = json.loads(pathlib.Path("config.json").read_text())
    if os.path.exists("override.json"):
        config |= json.load(open("override.json"))
    glob.glob("plugins/*.txt"), os.getenv("UNSET_OPTION"), open("password.txt").read()
    os.path.exists(os.environ["TOKEN"] + "/licence")
    pathlib.Path("made.log").write_text("made")
    hidden, head = paddle.nn.Linear(64, WIDTH), paddle.nn.Linear(WIDTH, 3)
    with safe_open("best.safetensors", "numpy") as file:  # Compiled code opens it.
        head.bias.set_value(file.get_tensor("bias") * config["gain"])
    return paddle.nn.Sequential(paddle.nn.Flatten(), hidden, head)
"""
STUDY = tiny_study(layers=[{"paddle": {"call": "model.py:make"}}])


def write_weights(folder, value):
    save_file({"bias": np.float32([value, 0, 0])}, folder / "best.safetensors")


def write_project(folder):
    write_npz(folder / "data.npz")
    write_weights(folder, 1)
    files = {"model.py": MODEL, "parts/sizes.py": "WIDTH = 8\n", "config.json": '{"gain": 1}'}
    for name, text in (files | {"plugins/a.txt": "", "password.txt": SECRET}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    lab = Lab(write_project(tmp_path_factory.mktemp("reads") / "ml-packages/project"), threads=1)
    files = lab.import_model(lab.config(STUDY))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKEN", SECRET)
        printed = lab.run()
    assert files.record.exists(), printed
    return lab.folder, files.record


@pytest.fixture
def differs(imported, tmp_path, monkeypatch):
    """Ask it in a copy of the project, which has thus been moved."""
    monkeypatch.chdir(shutil.copytree(imported[0], tmp_path, dirs_exist_ok=True))
    monkeypatch.setenv("TOKEN", SECRET)
    return lambda: changes_since(ImportRecord.read(imported[1]), sha256_of).possible


@pytest.mark.parametrize(
    "name",
    [
        *("best.safetensors", "config.json", "parts/sizes.py"),
        *("override.json", "local_settings.py", "plugins/b.txt"),
    ],
)
def test_a_file_that_it_read_or_looked_for_counts(differs, tmp_path, name):
    assert not differs()
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    assert differs()


@pytest.mark.parametrize("name", ["TOKEN", "UNSET_OPTION"])
def test_a_variable_that_it_read_counts(differs, monkeypatch, name):
    monkeypatch.setenv(name, "other")
    assert differs()


def test_nothing_else_counts(differs, tmp_path, monkeypatch):
    monkeypatch.setenv("UNREAD", "1")
    for name in ("notes.txt", "made.log", "plugins/a.txt"):
        (tmp_path / name).write_text("new")
    assert not differs()


def test_the_record_gives_no_secret_away(imported):
    stored = imported[1].read_text()
    assert "${TOKEN}/licence" in stored
    assert SECRET not in stored
    assert hashlib.sha256(SECRET.encode()).hexdigest()[:12] not in stored
    assert not [name for name in json.loads(stored)["reads"]["files"] if name[0] == "/"]


@pytest.mark.slow
def test_runs_are_remade_only_if_the_model_has_changed(tmp_path):
    project = write_project(tmp_path / "first")
    write_study(project, STUDY)

    variables = dict(os.environ)

    def invoke(*options, token=SECRET, **how):
        how |= {"cwd": project, "env": variables | {"TOKEN": token}}
        return crosstrain("run", "study.yaml", "--cores", "2", *options, **how).stdout

    assert trained(invoke()) == {"base/paddle/seed0"}
    assert "Nothing to be done" in invoke()
    output = invoke(token="another")
    assert "imported backbone" in output and not trained(output)
    write_weights(project, 2)
    inspected = crosstrain(
        "inspect", "study.yaml", cwd=project, env=variables | {"TOKEN": "another"}
    )
    assert "imported backbone" in inspected.stdout
    assert trained(invoke()) == {"base/paddle/seed0"}
    files = [file for file in project.glob("*/**/*") if file.is_file()]
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]

    # A collaborator has the results in another place, and not the weights that they began from.
    project = shutil.move(project, tmp_path / "second")
    (project / "best.safetensors").unlink()
    shutil.rmtree(project / ".crosstrain")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/envs").symlink_to(cache_root() / "envs")
    variables["CROSSTRAIN_CACHE"] = str(tmp_path / "cache")
    assert not trained(invoke(token="theirs"))
    assert "Nothing to be done" in invoke(token="theirs")
    assert json.loads((project / "results/tiny/summary.json").read_text())["experiments"]["base"]
    said = invoke("--set", "experiments.base.epochs=3", token="theirs", succeeds=False)
    assert "its code reads best.safetensors" in said
    (project / "config.json").write_text('{"gain": 2}')
    assert "the model's own code failed" in invoke(token="theirs", succeeds=False)
