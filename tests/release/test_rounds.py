"""The rounds that version 0.2 stored, which timed `tuned` alone."""

import pytest
from harness.support import crosstrain
from release.projects import RESULTS, RUNS, changed, files_of, read_json, unpack

from crosstrain.pipeline.plan import Plan
from crosstrain.report.analysis import analyse
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.results.layout import Results
from crosstrain.results.records import AuditRecord
from crosstrain.study.loading import load_study


@pytest.fixture
def project(tmp_path):
    return unpack("typed", tmp_path, "0.2")


def test_they_open_as_what_they_are(project):
    analysis = analyse([read_source(Results(project / RESULTS))])
    assert analysis.comparisons[0].speed.basis == "rounds"
    assert verdict(analysis).headline.startswith("With crosstrain's rewrites (tuned)")


def test_only_stock_is_left_to_time_and_nothing_to_train(project, monkeypatch):
    monkeypatch.chdir(project)
    pending = Plan(load_study(project / "study.yaml"), "").pending()
    assert {each.stage for each in pending}.isdisjoint({"prepare", "train", "evaluate"})
    (job,) = (each.spec.job for each in pending if each.stage == "timing")
    assert [each.config.experiment.execution.preset for each in job.members] == ["stock"] * 2


@pytest.mark.slow
def test_a_run_adds_stock_and_keeps_the_rest_and_an_unproven_run_then_fails_it(project):
    def run(**how):
        return crosstrain("run", "study.yaml", "--cores", "1", cwd=project, **how).stdout

    (record,) = (project / RUNS).glob("timing/*/timing.json")
    before = files_of(project, "base") | {record.relative_to(project): record.read_bytes()}
    run()
    assert changed(before, project) == []
    summary = read_json(project / RESULTS / "summary.json")
    assert summary["comparisons"][0]["stock_speed_ratio"]["basis"] == "rounds"
    assert summary["verdict"][0].startswith("Under stock")
    assert "paddle (stock)" in (project / RESULTS / "timing.csv").read_text()
    assert "Nothing to be done" in run()

    audit = Results(project / RESULTS).run("base", "paddle", 0).audit
    AuditRecord(comparisons=(), failure="the outputs differ.").write(audit)
    (project / RUNS / "report.stamp").unlink()
    for _ in range(2):
        assert "base/paddle/seed0: the outputs differ." in run(succeeds=False)
    assert ",unproven," in (project / RESULTS / "runs.csv").read_text()
