"""crosstrain as a user installs it: in a clean environment, and run from a folder of their own."""

import os
import re
import shlex
import sys

import numpy as np
import pytest
from harness.support import (
    REPOSITORY,
    TOOLS,
    copy_repository,
    read_rows,
    run,
    tiny_study,
    trained,
    write_npz,
    write_study,
)
from PIL import Image

pytestmark = pytest.mark.xdist_group("installed")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    tree = copy_repository(tmp_path_factory.mktemp("source"))
    who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "-A"], [*who, "commit", "-qm", "all"]):
        run(["git", *command], cwd=tree)
    return tree


def install(requirement, folder):
    """Returns a function that runs a command line with only that installation on its PATH."""
    uv, environment = TOOLS / "uv", folder / "environment"
    run([uv, "venv", "--python", sys.executable, environment], cwd=folder)
    # The wheel's own list decides what is installed, and the lock only which versions.
    pins = ["--constraints", REPOSITORY / "envs/workflow.txt"]
    run([uv, "pip", "install", "--python", environment, *pins, requirement], cwd=folder)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["PATH"] = os.pathsep.join([str(environment / "bin"), os.defpath])
    return lambda line, cwd, **how: run(shlex.split(line), cwd=cwd, env=variables, **how).stdout


OWN_MODEL = """
from paddle import nn

def network(classes):
    return nn.Sequential(nn.Conv2D(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(144, classes))
"""


def assert_runs_an_imported_model(shell, folder):
    folder.mkdir()
    (folder / "model.py").write_text(OWN_MODEL)
    write_npz(folder / "data.npz", shape=(8, 8, 1))
    layer = {"paddle": {"call": "model.py:network", "args": {"classes": "classes"}}}
    write_study(folder, tiny_study(["tensorflow", "paddle"], layers=[layer]))
    output = shell("crosstrain run study.yaml", folder)
    assert trained(output) == {"base/tensorflow/seed0", "base/paddle/seed0"}
    first, second = (float(row["test_loss"]) for row in read_rows(folder / "results/tiny/runs.csv"))
    assert first == pytest.approx(second, 1e-3)


@pytest.mark.slow
def test_the_tutorial_runs_from_a_built_wheel(tree, tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=tree)
    shell = install(next(tmp_path.glob("*.whl")), tmp_path)
    folder, rng = tmp_path / "my work", np.random.default_rng(0)
    for name, axis in (("cats", 0), ("dogs", 1)):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(15):
            stripes = 200 * (np.indices((100, 120))[axis] // rng.integers(4, 12) % 2)
            pixels = stripes[..., None] + rng.integers(0, 50, (100, 120, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"photos/{name}/{number}.jpg")

    page = (REPOSITORY / "docs/tutorial.md").read_text()
    (study,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    # One seed of the three keeps this test short.
    (folder / "study.yaml").write_text(study.replace("seeds: [0, 1, 2]", "seeds: [0]"))
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    inspected, listed, ran, predicted = (shell(command, folder) for command in commands)
    assert "backbone.layer4.1.conv2" in inspected
    assert "2 of 2 runs to train" in listed
    assert trained(ran) == {"head/tensorflow/seed0", "head/paddle/seed0"}
    assert [float(row["accuracy"]) for row in read_rows(folder / "results/photos/runs.csv")] == [
        1,
        1,
    ]
    assert len(re.findall(r"(?m)^photos/cats/\d+\.jpg\s+1\s+cats\b", predicted)) == 15
    assert_runs_an_imported_model(shell, tmp_path / "own")


@pytest.mark.slow
def test_init_writes_a_study_that_runs_when_installed_from_git(tree, tmp_path):
    shell = install(f"crosstrain @ git+{tree.as_uri()}", tmp_path)
    assert "cd new && crosstrain run study.yaml" in shell("crosstrain init new", tmp_path)
    assert "already there" in shell("crosstrain init new", tmp_path, succeeds=False)
    folder = tmp_path / "new"
    assert "cmd: crosstrain run study.yaml" in (folder / "dvc.yaml").read_text()
    assert (folder / "study.schema.json").exists()
    quick = "--set frameworks=[paddle] --set seeds=[0] --set max_steps=3"
    output = shell(f"crosstrain run study.yaml {quick}", folder)
    assert trained(output) == {"tuned/paddle/seed0", "stock/paddle/seed0"}
    assert (folder / "results/quickstart/report.html").exists()

    shell("crosstrain init other --from lenet", tmp_path)
    listed = shell("crosstrain run study.yaml --profile slurm --dry-run", tmp_path / "other")
    assert "6 of 6 runs to train" in listed
    assert_runs_an_imported_model(shell, tmp_path / "own")
