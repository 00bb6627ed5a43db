"""`--fresh` on a study of the release gives the same numbers, in files of the same form."""

from types import SimpleNamespace

import pytest
from harness.support import crosstrain, trained
from release import surface
from release.projects import (
    HERE,
    RESULTS,
    RUNS,
    assert_same_training,
    keep_experiments,
    read_json,
    run_study,
    unpack,
)

NAMES = [
    f"{preset}/{framework}/seed0"
    for preset in ("stock", "tuned")
    for framework in ("tensorflow", "paddle")
]
FIELDS = read_json(HERE / "surface.json")["result_fields"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release-fresh")]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    project = unpack("finished", tmp_path_factory.mktemp("fresh"))
    keep_experiments(project, "stock", "tuned")
    return SimpleNamespace(project=project, output=run_study(project, "--fresh"))


@pytest.mark.parametrize("name", NAMES)
def test_the_numerics_are_those_of_the_release(fresh, finished, name):
    assert name in trained(fresh.output)
    new, old = fresh.project / RUNS / name, finished / RUNS / name
    assert_same_training(new, old)
    scores = [read_json(run / "evaluation.json")["test"] for run in (new, old)]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=1e-5)


def test_a_study_is_filled_in_with_the_defaults_of_the_release(fresh, finished):
    new, old = (
        dict(surface.leaves(read_json(project / RUNS / NAMES[-1] / "run.json")["setup"]))
        for project in (fresh.project, finished)
    )
    # An empty mapping may have gained keys.
    old = {path: value for path, value in old.items() if value != {}}
    assert {path: new.get(path) for path in old} == old


@pytest.mark.parametrize("file", FIELDS)
def test_a_result_file_has_every_field_of_the_release(fresh, file):
    assert set(FIELDS[file]) - set(surface.result_fields(fresh.project / RESULTS)[file]) == set()


def test_compare_takes_fresh_runs_for_the_same_jobs_as_those_of_the_release(
    fresh, finished, tmp_path
):
    output = crosstrain("compare", finished / RESULTS, fresh.project / RESULTS, cwd=tmp_path).stdout
    assert "jobs differ" not in output + (tmp_path / "comparison.html").read_text()
    compared = read_json(tmp_path / "comparison.json")["comparisons"]
    paired = {
        name for each in compared if each["between"] == "sources" for name in each["experiments"]
    }
    assert paired == {"stock", "tuned"}
