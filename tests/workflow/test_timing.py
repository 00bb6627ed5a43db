"""The timing stage and the fork servers, in a real study."""

import json
import re
import shutil

import psutil
import pytest
from harness.support import crosstrain, read_rows, tiny_study, write_npz, write_study

pytestmark = pytest.mark.xdist_group("timing-workflow")
RESULTS = "results/tiny"


def run_study(folder, *options):
    return crosstrain("run", "study.yaml", "--cores", "2", *options, cwd=folder).stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed") / "a study"
    study = tiny_study(execution={"threads": 1}) | {"timing": {"budget": 1}}
    study["experiments"]["rate"] = {"extends": "base", "optimizer": {"lr": 1e-4}}
    study["experiments"]["large"] = {"extends": "base", "input": {"size": 128}}
    write_study(folder, study)
    write_npz(folder / "data.npz")
    assert re.search(r"timing: \d+ launches", run_study(folder))
    return folder


def test_rounds_decide_and_a_learning_rate_is_timed_once(project):
    rows = read_rows(project / RESULTS / "timing.csv")
    assert list(rows[0]) == ["experiment", "framework", "launch", "round", "samples", "seconds"]
    assert {row["experiment"] for row in rows} == {"base", "large"}
    summary = json.loads((project / RESULTS / "summary.json").read_text())
    rate, large = (each["speed_ratio"] for each in summary["comparisons"])
    assert (rate["basis"], rate["outcome"], rate["mean"]) == ("rounds", "equal", 1)
    assert large["basis"] == "rounds" and large["mean"] < 0.5


def test_no_fork_server_outlives_the_invocation(project):
    processes = psutil.process_iter(["cwd", "status"])
    assert [
        p for p in processes if p.info["cwd"] == str(project) and p.info["status"] != "zombie"
    ] == []


def test_a_forked_run_has_the_bytes_and_the_memory_of_a_new_process(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    for part in ("runs", "checkpoints"):
        shutil.rmtree(copy / RESULTS / part / "rate")
    (job,) = (f for f in copy.glob(".crosstrain/jobs/train-*") if '"rate/paddle' in f.read_text())
    crosstrain("stage", job, cwd=copy)
    forked, new = (folder / RESULTS / "runs/rate/paddle/seed0" for folder in (project, copy))
    assert (forked / "model.safetensors").read_bytes() == (new / "model.safetensors").read_bytes()
    records = [json.loads((folder / "run.json").read_text()) for folder in (forked, new)]
    peaks = [each["usage"]["peak_memory_mb"] for each in records]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.1)


def test_what_dvc_carries_times_nothing_again_and_fresh_does(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "logs"))
    table, before = copy / RESULTS / "timing.csv", (project / RESULTS / "timing.csv").read_text()
    table.unlink()
    assert "Nothing to be done" in run_study(copy)
    assert table.read_text() == before
    assert not re.search(r"(?m)^timing ", run_study(copy, "--set", "seeds=[0, 1]", "--dry-run"))
    assert re.search(r"(?m)^timing ", run_study(copy, "--fresh", "--dry-run"))

    run_study(copy, "--set", "timing=false")
    assert not table.exists()
    summary = json.loads((copy / RESULTS / "summary.json").read_text())
    assert {each["basis"] for each in summary["comparisons"]} == {"seeds"}
