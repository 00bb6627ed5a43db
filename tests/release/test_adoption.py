"""`crosstrain run` on a study that the release finished."""

import html
import json
import re
import shutil
from types import SimpleNamespace

import pytest
from harness.support import read_rows, trained
from release.projects import (
    RESULTS,
    RUNS,
    assert_same_training,
    changed,
    epochs_trained,
    files_of,
    keep_experiments,
    losses,
    run_study,
    unpack,
)

UNTOUCHED = ("stock", "tuned", "transferred", "resumed")
TOUCHED = "touched/paddle/seed0"

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release-adoption")]


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    project = unpack("finished", tmp_path_factory.mktemp("adopted"))
    return SimpleNamespace(
        project=project,
        planned=run_study(project, "--dry-run"),
        first=run_study(project),
        second=run_study(project),
    )


def test_a_dry_run_lists_only_the_run_that_a_fault_touched(adopted):
    assert re.findall(r"(?m)^\s+train\s+(\S+/seed\d+)", adopted.planned) == [TOUCHED]


def test_no_other_run_is_retrained(adopted):
    assert trained(adopted.first) <= {TOUCHED}


def test_no_byte_of_another_run_or_its_checkpoints_changes(adopted, finished):
    assert changed(files_of(finished, *UNTOUCHED), adopted.project) == []


def test_the_touched_run_is_remade_from_its_start_and_the_terminal_says_why(adopted):
    assert epochs_trained(adopted.first).get(TOUCHED) == [1, 2]
    assert "corrected" in adopted.first


def test_the_touched_run_departs_from_the_release_at_its_batch_of_one(adopted, finished):
    new, old = (losses(project / RUNS / TOUCHED) for project in (adopted.project, finished))
    assert new[:2] == pytest.approx(old[:2], rel=1e-5)
    assert new[2] != pytest.approx(old[2], rel=1e-2)


@pytest.mark.parametrize("experiment", ["stock", "tuned"])
def test_parity_is_checked_again_and_holds(adopted, finished, experiment):
    record = f"{RESULTS}/parity/{experiment}/paddle/parity.json"
    assert (adopted.project / record).stat().st_mtime > (finished / record).stat().st_mtime
    rows = read_rows(adopted.project / RESULTS / "parity.csv")
    assert {row["ok"] for row in rows if row["experiment"] == experiment} == {"true"}


def test_the_terminal_says_that_another_version_made_the_runs(adopted):
    assert re.search(r"(?m)^(?=.*version).*--fresh", adopted.first)


def test_the_report_says_that_another_version_made_the_runs(adopted):
    page = (adopted.project / RESULTS / "report.html").read_text()
    text = html.unescape(re.sub(r"(?s)<script.*?</script>|<.*?>", "", page))
    assert re.search(r"(?m)^(?=.*version).*--fresh", text)


def test_the_report_has_every_run_with_the_scores_of_the_release(adopted, finished):
    def scores(project):
        return {
            (row["experiment"], row["framework"]): (row["accuracy"], row["test_loss"])
            for row in read_rows(project / RESULTS / "runs.csv")
            if row["experiment"] in UNTOUCHED
        }

    assert scores(adopted.project) == scores(finished)


def test_the_runs_of_the_release_are_compared_by_their_seeds_and_the_report_says_so(adopted):
    summary = json.loads((adopted.project / RESULTS / "summary.json").read_text())
    between = [each for each in summary["comparisons"] if each["between"] == "frameworks"]
    assert {each["basis"] for each in between} == {"seeds"}
    assert "a version that took no rounds" in adopted.first


def test_a_second_invocation_has_nothing_to_do(adopted):
    assert "Nothing to be done" in adopted.second


def test_more_epochs_go_on_from_the_checkpoints_of_the_release(adopted, answers, tmp_path):
    # Parity has been checked in this folder, and need not be paid for again.
    project = shutil.copytree(adopted.project, tmp_path / "longer")
    keep_experiments(project, "stock", "tuned")
    output = run_study(project, "--set", "experiments.tuned.epochs=4", "--until", "train")
    frameworks = ("tensorflow", "paddle")
    assert epochs_trained(output) == {f"tuned/{name}/seed0": [3, 4] for name in frameworks}
    for name in frameworks:
        assert_same_training(project / RUNS / f"tuned/{name}/seed0", answers / "longer" / name)
