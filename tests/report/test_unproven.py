"""A run that failed its audit is named, and is in nothing that is concluded."""

import json

import pytest
from harness.support import read_rows
from harness.synthetic import Study

from crosstrain.cli import main
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Placement
from crosstrain.report.aggregate import write_report
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import AuditRecord, Comparison, ImportRecord, StudyIndex
from crosstrain.stages import report

FAILURE = 'the outputs differ by 0.3, first at the module "gate".'
AGREES = Comparison(quantity="logits", error=1e-12, tolerance=1e-6, ok=True)


def audit(study, experiment, framework, seed, failure=FAILURE):
    file = study.results.run(experiment, framework, seed).audit
    AuditRecord(comparisons=(), failure=failure).write(file)


def imported(study, **keys):
    study.index["imports"] = keys
    for key in keys.values():
        ImportRecord(
            backend="paddle", graph="g", weights={}, sources={}, comparisons=[AGREES], versions={}
        ).write(study.results.import_record(key))
    for folder in study.results.folder.glob("runs/*/*/seed*"):
        AuditRecord(comparisons=(), failure=None).write(RunFiles(folder).audit)
    return study


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path / "results").add("base", "tensorflow", [2000, 2020, 1990])
    study.add("base", "paddle", [1000, 1010, 9000], [0.9, 0.9, 0.3])
    twins = {("base", "tensorflow"): 700, ("base", "paddle"): 100}
    return imported(study.time(stock=twins), base="key")


def test_the_report_is_written_without_it_and_then_the_job_fails(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    audit(study, "base", "paddle", 2)
    audit(study, "base", "paddle", 1, failure=None)
    results = study.save()
    job = report.ReportJob(results=results.folder, index=StudyIndex.read(results.index))
    with pytest.raises(CrosstrainError, match=f"base/paddle/seed2: {FAILURE}"):
        job.run(Placement())
    *others, last = read_rows(results.runs_table)
    assert {row["status"] for row in others} == {"ok"}
    assert (last["status"], last["accuracy"], last["samples_per_s"]) == ("unproven", "", "")
    assert "base/paddle/seed2" not in results.curves.read_text()
    summary, page = json.loads(results.summary.read_text()), results.report.read_text()
    assert summary["warnings"] == [f"base/paddle/seed2 is unproven, and is in no result: {FAILURE}"]
    assert "base/paddle/seed2 is unproven" in page and "import is proven" not in page
    paddle = summary["experiments"]["base"]["paddle"]
    assert paddle["accuracy"]["mean"] == pytest.approx(0.9)
    assert paddle.keys().isdisjoint({"rounds", "stock"})
    (comparison,) = summary["comparisons"]
    assert (comparison["basis"], comparison["stock_speed_ratio"]) == ("seeds", None)
    assert comparison["speed_ratio"]["mean"] == pytest.approx(2)


def test_an_import_is_proven_only_if_every_run_has_passed_its_audit(study):
    assert "The import is proven" in " ".join(study.summary()["verdict"])
    study.results.run("base", "paddle", 2).audit.unlink()
    summary = study.summary()
    assert "The import is proven" not in " ".join(summary["verdict"])
    assert "The runs of base have not been audited" in summary["warnings"][0]


def test_with_every_run_unproven_there_is_no_verdict(study):
    for run in study.runs:
        audit(study, run.experiment, run.framework, run.seed)
    summary = study.summary()
    assert summary["verdict"] == ["Every finished run is unproven, so there is no verdict."]
    assert (summary["experiments"], len(summary["warnings"])) == ({}, 6)
    write_report(study.results)
    assert [row["status"] for row in read_rows(study.results.runs_table)] == ["unproven"] * 6


def test_it_wins_no_sweep_and_only_other_imports_stay_proven(tmp_path):
    study, names = Study(tmp_path), [f"grid,optimizer.lr={rate}" for rate in (1, 2, 3)]
    for rate, name in enumerate(names, 1):
        study.add(name, accuracies=0.3 * rate, swept={"optimizer.lr": rate}, validation=0.0)
    imported(study.add("other", data="other"), **dict.fromkeys(names, "swept"), other="other")
    audit(study, names[2], "tensorflow", 0)
    summary = study.summary()
    assert summary["sweeps"][0]["ranking"] == [names[1], names[0]]
    assert "The import is proven for other:" in " ".join(summary["verdict"])


def test_compare_leaves_it_out_and_its_gate_does_not_pass(study, tmp_path, capsys):
    audit(study, "base", "paddle", 2)
    old = Study(tmp_path / "old").add("base", "paddle", [1000, 1010, 990])
    folders = [str(each.save().folder) for each in (old, study)]
    options = ["-o", str(tmp_path / "c.html"), "--fail-on-regression", "5"]
    assert main(["compare", *folders, *options]) == 2
    assert "Cannot judge: base/paddle/seed2 of " in capsys.readouterr().out
    (comparison,) = json.loads((tmp_path / "c.json").read_text())["comparisons"]
    assert comparison["accuracy_difference"]["mean"] == 0
