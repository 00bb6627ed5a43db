"""The time left, on a clock that the test moves, and failures as they are told."""

import pytest
from harness.support import tiny_study, write_npz, write_study

from crosstrain.events import Event
from crosstrain.pipeline.failures import Failure, collect, describe
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.watching.progress import StudyProgress
from crosstrain.study.loading import load_study


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz")
    study = write_study(tmp_path, tiny_study(("tensorflow", "paddle"), seeds=(0, 1, 2)))
    return Plan(load_study(study, {}), "").of_stage("train")


def test_the_time_left_follows_each_frameworks_own_pace(runs):
    now = [0.0]
    progress = StudyProgress(runs, lambda: now[0])
    progress.start(runs[0], is_queued=False)
    assert progress.seconds_left() is None
    for now[0], done in ((10, 500), (20, 600)):
        progress.running[runs[0]].hear(Event("progress", "", done, 1000), now[0])
    # It resumed half way, has 40 s to go, and so takes 60 s, as the other five are taken to.
    assert progress.seconds_left() == pytest.approx(40 + 5 * 60)
    now[0] = 60
    progress.finish(runs[0])
    progress.start(runs[1], is_queued=False)
    now[0] = 70
    progress.finish(runs[1])
    assert progress.seconds_left() == pytest.approx(2 * 60 + 2 * 10)
    for each in runs[2:4]:
        progress.start(each, is_queued=False)
    assert progress.seconds_left() == pytest.approx(70)


@pytest.mark.parametrize(
    ("words", "is_final"),
    [("Invalid partition name specified", True), ("Socket timed out on send/recv", False)],
)
def test_only_a_refusal_that_may_pass_is_tried_again(tmp_path, words, is_final):
    message = f"SLURM sbatch failed. The error message was '{words}'.\n    sbatch call:\n sbatch"
    failure = collect("report", tmp_path / "job.json", message, [])
    assert (failure.text, failure.is_final) == (f"Slurm refused the job: {words}", is_final)


def test_each_cause_is_told_once_and_none_is_left_out():
    failures = [Failure(job=f"job {n}", cause=f"cause {max(n, 3)}") for n in range(12)]
    said = "\n".join(describe(failures))
    assert [said.count(f"cause {n}") for n in range(3, 12)] == [1] * 9
    assert "Failed: job 0, job 1 and 2 more." in said
