"""The commands that read results, on those of the release."""

import csv
import io
import subprocess

import pytest
from harness.support import TOOLS, crosstrain, read_rows
from release import surface
from release.projects import RESULTS, RUNS, read_json, unpack

MODELS = {"run": f"{RUNS}/tuned/paddle/seed0", "checkpoint": "checkpoint.safetensors"}
TIMINGS = ("latency_ms", "inference_samples_per_s")


def printed(*arguments, cwd):
    command = [TOOLS / "crosstrain", *arguments, "--framework", "paddle"]
    return subprocess.check_output(command, cwd=cwd, stdin=subprocess.DEVNULL, text=True)


def test_compare_finds_no_regression_between_two_copies(tmp_path):
    first, second = (unpack("three-seeds", tmp_path / name) / RESULTS for name in "ab")
    crosstrain("compare", first, second, "--fail-on-regression", "5", cwd=tmp_path)
    accuracy = read_json(first / "summary.json")["experiments"]["base"]["paddle"]["accuracy"]
    assert f"{100 * accuracy['mean']:.2f}" in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize("model", MODELS)
def test_evaluate_gives_the_scores_of_the_release(finished, answers, tmp_path, model):
    output = printed("evaluate", MODELS[model], "--json", tmp_path / "scores.json", cwd=finished)
    files = (tmp_path / "scores.json", answers / f"evaluate-{model}.json")
    new, old = (dict(surface.leaves(read_json(file))) for file in files)
    expected = {
        path: pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
        for path, value in old.items()
        if path[0] not in TIMINGS
    }
    assert {path: new.get(path) for path in expected} == expected
    assert output.split() == (answers / f"evaluate-{model}.txt").read_text().split()


@pytest.mark.parametrize("model", MODELS)
def test_predict_gives_the_classes_of_the_release(finished, answers, model):
    output = printed("predict", MODELS[model], "images.npy", "--top", "3", "--csv", cwd=finished)
    rows = list(csv.DictReader(io.StringIO(output)))
    for new, old in zip(rows, read_rows(answers / f"predict-{model}.csv"), strict=True):
        assert float(new["probability"]) == pytest.approx(float(old.pop("probability")), rel=1e-5)
        assert new.items() >= old.items()


@pytest.mark.parametrize("framework", ["tensorflow", "paddle"])
def test_export_replaces_an_export_of_the_release_with_the_same_interface(
    finished, answers, tmp_path, framework
):
    description = answers / f"export-{framework}.json"
    (tmp_path / "export.json").write_bytes(description.read_bytes())
    crosstrain("export", MODELS["run"], "--framework", framework, "-o", tmp_path, cwd=finished)
    new, old = read_json(tmp_path / "export.json"), read_json(description)
    assert dict(surface.leaves(new)).items() >= dict(surface.leaves(old)).items()
    assert [name for name in old["files"] if not (tmp_path / name).exists()] == []
