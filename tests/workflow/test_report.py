"""The report, on files that real training wrote."""

import json
import os
import re

import numpy as np
import pytest
from harness.browsing import assert_same_numbers_as_runs_csv, chromium, opened, table_on
from harness.support import TOOLS, crosstrain, read_rows, run, snakemake, tiny_study, write_study

from crosstrain.report.terminal import print_summary
from crosstrain.results.layout import Results

pytestmark = pytest.mark.xdist_group("report")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two learning rates, of which one diverges."""
    folder = tmp_path_factory.mktemp("report")
    study = tiny_study(optimizer={"name": "sgd", "lr": 0.1}, sweep={"optimizer.lr": [0.1, 1e30]})
    study["datasets"]["toy"] = {
        "sample": "fashion-mnist",
        "limit": {"train": 200, "test": 50},
        "split": {"validation": 0.2},
    }
    write_study(folder, study)
    snakemake(folder)
    return Results(folder / "results" / "tiny")


def test_a_sweep_is_summed_up_with_its_winner_and_its_diverged_runs(results, capsys):
    print_summary(results)
    printed = capsys.readouterr().out
    assert "optimizer.lr=0.1 reaches" in printed
    assert "1 of 2 runs diverged" in printed
    rows = read_rows(results.runs_table)
    statuses = {float(row["optimizer.lr"]): row["status"] for row in rows}
    assert statuses == {0.1: "ok", 1e30: "diverged"}
    for row in rows:
        parts = [float(row[key]) for key in row if key.startswith("wall_") and key != "wall_s"]
        assert sum(parts) == pytest.approx(float(row["wall_s"]))


def test_chromium_shows_the_numbers_of_runs_csv_with_no_error_or_request(results):
    with chromium() as browser, opened(browser, results.report) as page:
        assert_same_numbers_as_runs_csv(page, results.runs_table)
        assert len(table_on(page, "diverged")) == 1
        assert page.locator(".pictures img").count() > 0
        study = results.folder.parents[1] / "study.yaml"
        assert page.text_content("pre.study") == study.read_text()
        assert re.match(r"20\d\d-\d\d-\d\d", page.inner_text("header p"))


def test_each_run_keeps_the_predictions_that_its_accuracy_counts(results):
    (run,) = results.folder.glob("runs/*/*/*/predictions.npy")
    (labels,) = results.folder.glob("data/*/test-labels.npy")
    accuracy = float(read_rows(results.runs_table)[0]["accuracy"])
    assert (np.load(run) == np.load(labels)).mean() == pytest.approx(accuracy)


def test_results_compare_with_themselves_as_the_same_job(results, tmp_path):
    folder = results.folder
    printed = crosstrain("compare", folder, folder, cwd=tmp_path).stdout
    assert "Speed is from the seeds' own runs" in printed
    assert "jobs differ" not in printed


def test_dvc_reads_the_means_and_passes_over_the_prose(results, tmp_path):
    (tmp_path / "summary.json").write_bytes(results.summary.read_bytes())
    quiet = os.environ | {"DVC_NO_ANALYTICS": "1", "DVC_TEST": "1"}
    show = [TOOLS / "dvc", "metrics", "show", "--json", "summary.json"]
    metrics = json.loads(run(show, cwd=tmp_path, env=quiet).stdout)[""]["data"]["summary.json"]
    assert set(metrics["data"]) == {"format_version", "experiments"}
    shown = metrics["data"]["experiments"]["base,optimizer.lr=0.1"]["paddle"]["accuracy"]
    assert shown == {"mean": float(read_rows(results.runs_table)[0]["accuracy"])}
