"""`python: PATH`, with a virtual environment that has Paddle and none of the job's packages."""

import json
import sys

import pytest
from harness.support import TOOLS, crosstrain, run, tiny_study, trained, write_npz, write_study

from crosstrain.environments.virtual import Environment

LEFT_OUT = ("pydantic", "psutil", "tqdm", "_virtualenv", "__pycache__")


def make_interpreter(folder, has_paddle=True):
    run([sys.executable, "-m", "venv", "--without-pip", folder], cwd=folder.parent)
    [site] = folder.glob("lib/*/site-packages")
    if has_paddle:
        (bundled := Environment.bundled("paddle")).build()
        for each in bundled.folder.glob("lib/*/site-packages/*"):
            if not each.name.startswith(LEFT_OUT):
                (site / each.name).symlink_to(each)
    return site


def write(folder, **framework):
    write_npz(folder / "data.npz")
    own = {"name": "mine", "backend": "paddle", "python": "my env/bin/python"} | framework
    write_study(folder, tiny_study([own], epochs=1, execution={"threads": "all"}))


def invoke(folder, *options, **how):
    return crosstrain("run", "study.yaml", "--cores", "2", *options, cwd=folder, **how).stdout


@pytest.mark.slow
def test_it_trains_there_changes_nothing_and_notices_what_the_user_changes(tmp_path):
    site = make_interpreter(tmp_path / "my env")
    write(tmp_path)
    before = sorted((tmp_path / "my env").rglob("*"))
    assert trained(invoke(tmp_path)) == {"base/mine/seed0"}
    folder = tmp_path / "results/tiny/runs/base/mine/seed0"
    record = json.loads((folder / "run.json").read_text())
    assert (record["versions"]["paddle"], record["placement"]["threads"]) == ("3.3.1", 2)
    crosstrain("evaluate", folder, "--python", "my env/bin/python", cwd=tmp_path)
    assert sorted((tmp_path / "my env").rglob("*")) == before

    (site / "extra-1.0.dist-info").mkdir()
    (site / "extra-1.0.dist-info/METADATA").write_text("Name: extra\nVersion: 1.0\n")
    output = invoke(tmp_path)
    assert not trained(output)
    assert "timings are not pooled with newer ones" in " ".join(output.split())

    # A collaborator has the results, and no such interpreter.
    (tmp_path / "my env").rename(tmp_path / "away")
    assert "0 of 1 runs to train" in invoke(tmp_path, "--dry-run")
    needed = invoke(tmp_path, "--set", "seeds=[1]", succeeds=False)
    assert "frameworks[0].python: my env/bin/python: there is no such program" in needed

    (tmp_path / "away").rename(tmp_path / "my env")
    [installed] = site.glob("paddlepaddle-*.dist-info")
    installed.unlink()
    (site / "extra-1.0.dist-info/METADATA").write_text("Name: paddlepaddle_gpu\nVersion: 3.4\n")
    assert "1 of 1 runs to train" in invoke(tmp_path, "--dry-run")


@pytest.mark.parametrize(
    ("framework", "message"),
    [
        ({}, "frameworks[0].python: my env/bin/python: it has no paddle; install that there"),
        ({"python": "my env"}, "there is no such program; did you mean my env/bin/python?"),
        ({"python": "false"}, "false: it does not run as Python does (status 1)"),
        ({"lock": "mine.txt"}, "frameworks[0]: give lock or python, not both"),
    ],
)
def test_an_interpreter_that_cannot_serve_is_refused_with_its_cause(tmp_path, framework, message):
    make_interpreter(tmp_path / "my env", has_paddle=False)
    write(tmp_path, **framework)
    output = run(
        [TOOLS / "crosstrain", "run", "study.yaml", "--dry-run"], cwd=tmp_path, succeeds=False
    )
    assert message in output.stdout
    assert "Traceback" not in output.stdout
