"""The report of the user's own losses and metrics, and of runs that stop early."""

import json
import math

import pytest
from harness.support import read_rows
from harness.synthetic import Study

from crosstrain.report.aggregate import write_report
from crosstrain.report.analysis import analyse
from crosstrain.report.gate import judge
from crosstrain.report.render.figures import plan_figures
from crosstrain.report.runs import read_source
from crosstrain.tracking.following import _of_step

SPEEDS = [1000, 1010, 990]
LOW, HIGH = [-3.0, -3.1, -2.9], [-1.0, -1.2, -0.9]


def own(loss="own.py:loss", **metrics):
    """Options for `Study.add`. Each metric is its code and its direction."""
    described = {name: {"call": call, "better": way} for name, (call, way) in metrics.items()}
    options = {"loss": loss, "metrics": described}
    return {"options": options, "metric": next(iter(metrics), "loss"), "validation": 0.5}


def reported(study):
    names = {path.name for path in write_report(study.save())}
    return json.loads(study.results.summary.read_text()), names


@pytest.mark.parametrize(
    ("how", "column", "winner", "score"),
    [
        (own(), "test_loss", 0.1, "-2.50 validation loss"),
        (own(snr=("own.py:snr", "higher")), "snr", 0.01, "-0.533 validation snr"),
        (own(snr=("own.py:snr", "lower")), "snr", 0.1, "-2.50 validation snr"),
    ],
)
def test_the_first_metric_or_else_the_loss_picks_the_winner(tmp_path, how, column, winner, score):
    study = Study(tmp_path)
    for rate, scores in ((0.1, LOW), (0.01, HIGH)):
        study.add("grid", "paddle", SPEEDS, scores, swept={"optimizer.lr": rate}, **how)
    summary, names = reported(study)
    assert f"lr={winner} is the best of 2 settings, at {score}" in summary["verdict"][0]
    estimate = summary["experiments"]["grid,optimizer.lr=0.1"]["paddle"][column]
    assert estimate["interval"] == pytest.approx([-3.248, -2.752], abs=1e-3)
    assert "(-2.75 to -2.25)" in str(summary["overview"])
    assert read_rows(study.results.runs_table)[0][column] == "-3"
    header = study.results.curves.read_text().splitlines()[0].split(",")
    assert len(header) == len(set(header))
    assert read_rows(study.results.curves)[2][f"val_{how['metric']}"] == "-2.5"
    assert {f"{column}.svg", "loss-by-steps.svg", "sweep-1-1.svg"} <= names


@pytest.mark.parametrize(
    "sides",
    [
        (own("own.py:dice"), own("own.py:focal")),
        (own(), own({"call": "own.py:loss", "args": {"weight": 2}})),
        (own(f=("own.py:a", "higher")), own(f=("own.py:b", "higher"))),
        (own(accuracy=("own.py:a", "higher")), {"validation": 0.01}),
    ],
)
def test_scores_that_share_only_a_name_are_not_compared(tmp_path, sides):
    study = Study(tmp_path).add("a", "paddle", SPEEDS, LOW, **sides[0])
    summary, _ = reported(study.add("b", "paddle", SPEEDS, [0.9, 0.91, 0.92], **sides[1]))
    assert "best" not in str(summary["verdict"])
    assert "a and b lead with different losses or metrics" in summary["warnings"][0]
    (comparison,) = summary["comparisons"]
    assert [x for key, x in comparison.items() if key.endswith("_difference")] == [None]
    assert "textbf" not in (tmp_path / "tables/scores.tex").read_text()
    figures = plan_figures(analyse([read_source(study.results)]))
    assert len(list(figures)) == len({each.name for each in figures})
    assert [each.spec["params"][1]["value"] for each in figures.scores] == [["a", ""], ["b", ""]]


def test_two_losses_are_ranked_by_the_metric_that_they_share(tmp_path):
    study, snr = Study(tmp_path), ("own.py:snr", "higher")
    study.add("a", "paddle", SPEEDS, LOW, test_loss=0.1, **own("own.py:l1", snr=snr))
    summary, names = reported(study.add("b", "paddle", SPEEDS, HIGH, **own("own.py:l2", snr=snr)))
    assert summary["verdict"][0].startswith("b is the best of 2 experiments")
    assert "different losses, so only their snr is compared" in summary["warnings"][0]
    assert {"loss-by-steps.svg", "loss-by-steps-2.svg"} <= names
    assert "**0.100" not in (tmp_path / "tables/scores.md").read_text()

    reported(Study(tmp_path).add("a", "paddle", SPEEDS, LOW, **own()))
    left = {path.name for path in (tmp_path / "figures").iterdir()}
    assert not [name for name in left if "snr" in name or "-2." in name]


def test_a_metric_that_is_not_finite_is_named_and_wins_nothing(tmp_path):
    study, how = Study(tmp_path / "some"), own(snr=("own.py:snr", "higher"))
    for rate, scores in ((0.1, LOW), (0.01, [math.nan, *HIGH[1:]]), (1, [math.inf] * 3)):
        study.add("grid", "paddle", SPEEDS, scores, swept={"optimizer.lr": rate}, **how)
    summary, _ = reported(study)
    assert summary["sweeps"][0]["ranking"][0] == "grid,optimizer.lr=0.1"
    assert "have no finite snr" in summary["warnings"][0]
    assert "snr is not finite in 1 of 3" in str(summary["overview_notes"])

    never = Study(tmp_path / "all").add("a", "paddle", SPEEDS, [math.nan] * 3, **how)
    assert reported(never)[0]["verdict"][0].startswith("No run has a finite test snr")
    before = Study(tmp_path / "before").add("a", "paddle", SPEEDS, LOW, **how).save()
    gate = judge(analyse([read_source(before, "old"), read_source(never.results, "new")]), 5)
    assert "not finite" in gate.regressions[0]


def test_the_gate_fails_on_a_rise_in_a_negative_loss(tmp_path):
    low, high = (
        read_source(Study(tmp_path / name).add("a", "paddle", SPEEDS, x, **own()).save(), name)
        for name, x in (("low", LOW), ("high", HIGH))
    )
    assert "rose by 65.56% in loss" in judge(analyse([low, high]), 5).regressions[0]
    assert judge(analyse([high, low]), 5).status == 0


def test_seeds_that_stop_early_are_noted_and_cut_no_other_curve_short(tmp_path):
    study = Study(tmp_path)
    for seed, epochs in enumerate((2, 5, 3)):
        ending = {"kept_epoch": epochs - 1, "stopped_early": epochs < 5}
        study.add(seeds=[seed], epochs=epochs, validation=0.01, ending=ending)
    summary, _ = reported(study)
    notes = summary["experiments"]["base"]["tensorflow"]["notes"]
    assert notes == ["2 of 3 stopped early", "scored at the best validation epoch (1 to 4)"]
    rows = read_rows(study.results.runs_table)
    assert [row["kept_epoch"] + row["stopped_early"] for row in rows] == ["11", "40", "21"]
    chart = plan_figures(analyse([read_source(study.results)])).curves[0]
    points = [line.split(",") for line in chart.spec["data"]["values"].splitlines()]
    epochs = [(x, bool(low)) for _, is_epoch, x, _, low, _ in points if is_epoch == "1"]
    assert epochs == [("20", True), ("40", True), ("60", False), ("80", False), ("100", False)]


def test_a_tracker_passes_over_the_metrics_that_steps_lack():
    row = {"step": "0", "loss": "2", "miou": "", "lr": "1", "warmup": "1"}
    assert _of_step(row) == {"train/loss": 2, "train/lr": 1}
