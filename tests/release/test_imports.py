"""An import that version 0.2 stored is proven afresh, and keeps the runs that were right."""

import pytest
from harness.support import crosstrain, read_rows
from release.projects import (
    RESULTS,
    RUNS,
    assert_same_training,
    changed,
    epochs_trained,
    files_of,
    read_json,
    run_study,
    unpack,
)


def results_of(project, *experiments):
    """A run is stamped again once its import has been proven."""
    files = files_of(project, *experiments).items()
    return {name: content for name, content in files if name.suffix not in (".key", ".stamp")}


@pytest.mark.slow
def test_only_the_run_whose_seed_was_taken_over_is_remade(tmp_path):
    project = unpack("imported", tmp_path, "0.2")
    right = results_of(project, "paddle", "keras", "seeded/paddle/seed1")
    assert list(epochs_trained(run_study(project))) == ["seeded/paddle/seed0"]
    assert not changed(right, project)
    assert len(list(project.glob(f"{RUNS}/*/paddle/seed*/audit.json"))) == 6
    assert {row["status"] for row in read_rows(project / RESULTS / "runs.csv")} == {"ok"}
    assert "Nothing to be done" in run_study(project)


@pytest.mark.slow
def test_language_models_keep_their_runs(tmp_path):
    project = unpack("language", tmp_path, "0.2")
    right = results_of(project, "decoder", "llama")
    assert not epochs_trained(run_study(project))
    assert not changed(right, project)


@pytest.mark.slow
def test_a_model_that_was_wrongly_called_proven_is_refused_and_its_run_still_opens(tmp_path):
    project = unpack("counting", tmp_path, "0.2")
    before = results_of(project, "counting")
    said = crosstrain("run", "study.yaml", "--cores", "2", cwd=project, succeeds=False).stdout
    assert "self.steps: this changes as the model runs" in said
    assert not changed(before, project)
    crosstrain("report", RESULTS, cwd=project)
    assert "The import is proven" not in (project / RESULTS / "report.html").read_text()
    assert read_json(project / RESULTS / "summary.json")["warnings"]


@pytest.mark.slow
def test_an_interrupted_run_goes_on_and_ends_like_an_unbroken_one(tmp_path):
    project, answers = (unpack(name, tmp_path, "0.2") for name in ("interrupted", "answers"))
    [epochs] = epochs_trained(run_study(project)).values()
    assert epochs[0] > 1
    assert_same_training(project / RUNS / "base/paddle/seed0", answers / "unbroken")
