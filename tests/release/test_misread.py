"""A study of which version 0.2 read three datasets wrongly, and three rightly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from harness.support import crosstrain, trained
from release.projects import RESULTS, changed, files_of, unpack

from crosstrain.data.prepared import open_split
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.notices import replacements
from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import load_study

WRONG, RIGHT = {"series", "quoted", "thousands"}, {"pixels", "tabs", "commas"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := unpack("misread", tmp_path, "0.2"))
    return folder


def plan():
    planned = Plan(load_study(Path("study.yaml")), "crosstrain run study.yaml")
    planned.refuse_absent_files()
    planned.sources.save()
    return planned


def to_train(planned):
    return {each.spec.job.config.name for each in planned.of_stage("train") if each.is_pending}


def remove_sources(project):
    for file in project.iterdir():
        if file.suffix in (".npz", ".csv", ".tsv"):
            file.unlink()


def test_only_the_runs_on_misread_data_are_remade_and_the_terminal_says_why(project):
    for _ in ("read", "remembered"):
        planned = plan()
        assert to_train(planned) == WRONG
        said = "\n".join(replacements(planned, planned.pending()))
        assert all(word in said for word in ("rounded", "quotation marks", "thousands"))
        assert "settings or inputs have changed" not in said
    assert {name for name, each in planned.experiments.items() if each.data.exists()} == RIGHT


def test_they_are_remade_though_their_prepared_data_was_deleted(project):
    shutil.rmtree(f"{RESULTS}/data")
    assert to_train(plan()) == WRONG


def test_without_the_sources_all_stands_until_they_are_back(project, tmp_path):
    remove_sources(project)
    assert to_train(plan()) == set()
    unpack("misread", tmp_path, "0.2")
    assert to_train(plan()) == WRONG


def test_a_source_that_is_now_refused_stops_the_study(project):
    """The folder of the sound table stands for what 0.2 made of a doubtful one."""
    sound = plan().experiments["commas"].data
    Path("commas.csv").write_text("area;rooms;kind\n950;2;a\n1.250;3;b\n")
    shutil.copytree(sound, plan().experiments["commas"].data)
    with pytest.raises(CrosstrainError, match=r"datasets\.commas\.csv: commas\.csv: line 3"):
        plan()


@pytest.mark.slow
def test_the_remade_data_is_right_and_stays_so_after_a_pull(project):
    before = files_of(project, *RIGHT)
    output = crosstrain("run", "study.yaml", "--cores", "1", "--verbose", cwd=project).stdout
    assert trained(output) == {f"{name}/paddle/seed0" for name in WRONG}
    assert changed(before, project) == []
    inputs = {name: open_split(e.data, "train").inputs for name, e in plan().experiments.items()}
    np.testing.assert_array_equal(inputs["series"][..., 0], np.load("series.npz")["x_train"])
    assert len(inputs["quoted"]) == 30 and set(inputs["thousands"][:, 0]) == {950, 1250}
    assert not plan().pending()
    remove_sources(project)
    shutil.rmtree(".crosstrain")
    assert not plan().pending()
