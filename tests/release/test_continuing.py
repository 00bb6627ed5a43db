"""Work that the release began: interrupted, damaged, extended, or kept with DVC."""

import os
import shutil
from types import SimpleNamespace

import pytest
from harness.support import TOOLS, run, trained, write_study
from release.projects import (
    RESULTS,
    RUNS,
    assert_same_training,
    changed,
    epochs_trained,
    files_of,
    losses,
    read_json,
    run_study,
    unpack,
)
from ruamel.yaml import YAML

DAMAGED = {"model.safetensors": 0, "run.json": 1, "steps.csv": 2}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release-continuing")]


def test_an_interrupted_run_goes_on_and_ends_like_an_unbroken_one(answers, tmp_path):
    project, name = unpack("interrupted", tmp_path), "base/paddle/seed0"
    whole_epochs = len(losses(project / RUNS / name)) // 3
    output = run_study(project, "--until", "train")
    assert epochs_trained(output) == {name: list(range(whole_epochs + 1, 13))}
    assert_same_training(project / RUNS / name, answers / "unbroken")


def test_resume_from_continues_a_checkpoint_of_the_release(finished, answers, tmp_path):
    (checkpoint,) = finished.glob(f"{RESULTS}/checkpoints/tuned/tensorflow/seed0/*/step-*6.*")
    for file in (checkpoint, finished / "data.npz"):
        shutil.copy(file, tmp_path)
    study = YAML().load(finished / "study.yaml")
    study["frameworks"] = ["paddle"]
    continued = {"resume_from": checkpoint.name, "epochs": 4}
    study["experiments"] = {"continued": {**study["experiments"]["stock"], **continued}}
    write_study(tmp_path, study)
    name = "continued/paddle/seed0"
    assert epochs_trained(run_study(tmp_path, "--until", "train")) == {name: [3, 4]}
    assert_same_training(tmp_path / RUNS / name, answers / "longer/tensorflow")


def test_a_new_seed_joins_the_scores_of_old_runs_and_not_their_timings(tmp_path):
    project = unpack("three-seeds", tmp_path)
    assert trained(run_study(project, "--set", "seeds=[0,1,2,3]")) == {"base/paddle/seed3"}
    groups = read_json(project / RESULTS / "summary.json")["experiments"]["base"].values()
    old, new = (read_json(project / RUNS / f"base/paddle/seed{k}/run.json") for k in (0, 3))
    # Runs from two kinds of processor are never pooled, whichever version made them.
    pooled = old["machine"]["cpu"] == new["machine"]["cpu"]
    scored = sorted(group["accuracy"]["seeds"] for group in groups)
    assert scored == ([[0, 1, 2, 3]] if pooled else [[0, 1, 2], [3]])
    timed = [group["samples_per_s"]["seeds"] for group in groups]
    assert [seeds for seeds in timed if seeds not in ([0, 1, 2], [3])] == []


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    whole, project = (unpack("three-seeds", tmp_path_factory.mktemp("damage")) for _ in range(2))
    for name, seed in DAMAGED.items():
        file = project / RUNS / f"base/paddle/seed{seed}" / name
        os.truncate(file, file.stat().st_size // 2)
    run_study(project, "--until", "train")
    return SimpleNamespace(whole=whole, project=project)


@pytest.mark.parametrize("name", DAMAGED)
def test_a_truncated_file_is_made_again(repaired, name):
    damaged = f"{RUNS}/base/paddle/seed{DAMAGED[name]}"
    assert_same_training(repaired.project / damaged, repaired.whole / damaged)
    assert read_json(repaired.project / damaged / "run.json")["steps"] == 6


@pytest.mark.parametrize("source", ["present", "absent"])
def test_dvc_repro_with_the_pipeline_of_the_release_trains_nothing(tmp_path, source):
    project = unpack("three-seeds", tmp_path)
    before = files_of(project, "base")
    if source == "absent":
        (project / "data.npz").unlink()
    variables = os.environ | {
        "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": str(tmp_path / "dvc-state"),
        "DVC_GLOBAL_CONFIG_DIR": str(tmp_path / "dvc-config"),
    }
    (project / ".dvc").mkdir()
    (project / ".dvc/config").write_text("[core]\nanalytics = false\ncheck_update = false\n")
    output = run(["sh", "-ec", "git init -q; dvc repro"], cwd=project, env=variables).stdout
    assert trained(output) == set()
    assert changed(before, project) == []
    assert f"{RESULTS}/summary.json" in (project / "dvc.lock").read_text()
