"""The report takes an objective's metrics as they come."""

import json
from dataclasses import dataclass

import pytest
from harness.support import read_rows
from harness.synthetic import Study

from crosstrain.objectives.metrics import Metric
from crosstrain.report import runs
from crosstrain.report.aggregate import write_report
from crosstrain.report.analysis import analyse
from crosstrain.report.gate import judge
from crosstrain.report.terminal import print_summary
from crosstrain.results.records import Evaluation

LOW, HIGH = [12.0, 12.1, 11.9], [15.0, 15.3, 14.7]
SPEEDS = [1000, 1010, 990]


@dataclass(frozen=True)
class Regression:
    metrics = reported = (Metric("rmse", "RMSE", higher_is_better=False),)
    target, tokens_per_sample = 5.0, None
    evaluation_type = Evaluation


@pytest.fixture(autouse=True)
def regression(monkeypatch):
    monkeypatch.setattr(runs, "objective_of", lambda *_: Regression())


def test_the_lower_error_wins_and_is_reported_in_its_own_units(tmp_path, capsys):
    study = Study(tmp_path)
    for rate, extra in ((0.1, 10), (0.01, 0)):
        for framework, errors in (("tensorflow", HIGH), ("paddle", LOW)):
            how = {"swept": {"optimizer.lr": rate}, "validation": 1.0, "metric": "rmse"}
            study.add("grid", framework, SPEEDS, [each + extra for each in errors], **how)
    results = study.save()
    names = {path.name for path in write_report(results)}
    summary = json.loads(results.summary.read_text())

    assert (
        "lr=0.01 is the best of 2 settings, at 16.0 validation RMSE, 10.0 below"
        in summary["verdict"][0]
    )
    assert summary["comparisons"][0]["rmse_difference"]["mean"] == pytest.approx(3)
    assert summary["sweeps"][0]["ranking"] == ["grid,optimizer.lr=0.01", "grid,optimizer.lr=0.1"]
    assert read_rows(tmp_path / "tables" / "comparisons.csv")[0]["rmse"] == "paddle lower"
    run, epoch = read_rows(results.runs_table)[0], read_rows(results.curves)[2]
    assert (run["rmse"], run["val_rmse"], run["accuracy"]) == ("25", "26", "")
    assert (epoch["val_rmse"], epoch["val_accuracy"]) == ("26", "")
    assert {"rmse.svg", "rmse-by-steps.svg"} <= names
    assert not {"accuracy.svg", "confusion-1.svg"} & names
    assert "accuracy" not in results.report.read_text().lower()
    print_summary(results)
    assert "16.0 (15.3–16.7)" in capsys.readouterr().out


def test_the_gate_fails_on_a_rise_in_error_and_passes_a_fall(tmp_path):
    low, high = (
        runs.read_source(
            Study(tmp_path / name).add(speeds=SPEEDS, accuracies=errors, metric="rmse").save(), name
        )
        for name, errors in (("low", LOW), ("high", HIGH))
    )
    assert "rose by 25.00% in RMSE" in judge(analyse([low, high]), 5).regressions[0]
    assert judge(analyse([high, low]), 5).status == 0


def test_a_target_is_reached_from_above(tmp_path):
    study = Study(tmp_path).add(speeds=[1000] * 2, accuracies=[4.0, 9.0], metric="rmse")
    source = runs.read_source(study.save())
    below, above = map(source.figures, source.runs)
    assert below["time_to_target_s"] is not None
    assert above["time_to_target_s"] is None
