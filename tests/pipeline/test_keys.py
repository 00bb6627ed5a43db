"""Which edits change which keys. tests/workflow shows that keys decide what runs."""

import copy
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness.support import REPOSITORY, tiny_study, write_npz

from crosstrain.bundle import PACKAGE
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.code import Code, stage_modules
from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import resolve_study
from crosstrain.study.sweeps import set_value

STUDY = tiny_study(frameworks=("tensorflow", "paddle"))
STUDY["experiments"]["other"] = copy.deepcopy(STUDY["experiments"]["base"]) | {"batch_size": 8}
BASE = {"base/tensorflow/seed0", "base/paddle/seed0"}
ALL = BASE | {"other/tensorflow/seed0", "other/paddle/seed0"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz")


def plan(changes=(), study=STUDY):
    study = copy.deepcopy(study)
    for key, value in dict(changes).items():
        set_value(study, key, value, key)
    return Plan(resolve_study(study, Path("study.yaml")), "")


def keys(planned):
    return {stamp: task.spec.key for stamp, task in planned.jobs.items()}


def retrained(before, after):
    old, runs = keys(before), (task.spec for task in after.of_stage("train"))
    return {run.title for run in runs if old.get(run.stamp) != run.key}


def checkpoints(planned):
    return [task.spec.job.checkpoints for task in planned.of_stage("train")]


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"experiments.base.optimizer.lr": 0.02}, BASE),
        ({"experiments.base.execution.preset": "stock"}, BASE),
        ({"models.net.layers.0.conv.filters": 5}, ALL),
        ({"datasets.toy.limit.train": 30}, ALL),
        ({"seeds": [7, 0]}, {run.replace("seed0", "seed7") for run in ALL}),
        ({"experiments.base.optimizer.beta1": 0.9, "experiments.base.augment.flip": False}, set()),
        ({"hardware": "label", "parity.on_failure": "warn", "tracking.tensorboard": True}, set()),
        ({"experiments.base.frameworks": ["paddle"]}, set()),
    ],
)
def test_an_edit_retrains_exactly_what_depends_on_it(changes, expected):
    assert retrained(plan(), plan(changes)) == expected


def test_reordering_keys_changes_no_job():
    assert keys(plan()) == keys(plan(study=reversed_keys(STUDY)))


def test_the_order_of_optimizer_groups_counts_since_the_first_match_wins():
    groups = {"conv*": {"name": "sgd", "lr": 1}, "*": {"name": "sgd", "lr": 2}}
    key = "experiments.base.optimizer.groups"
    assert retrained(plan({key: groups}), plan({key: reversed_keys(groups)})) == BASE


def test_data_counts_by_content_and_not_by_name_or_time():
    before = plan()
    shutil.copy("data.npz", "copy.npz")
    os.utime("data.npz", (0, 0))
    assert (
        retrained(before, plan())
        == retrained(before, plan({"datasets.toy.npz": "copy.npz"}))
        == set()
    )
    write_npz(Path("data.npz"), seed=1)
    assert retrained(before, plan()) == ALL


def test_of_a_lock_file_only_the_frameworks_version_counts():
    lock, own = (
        Path("own.txt"),
        {"frameworks.1": {"name": "paddle", "backend": "paddle", "lock": "own.txt"}},
    )
    lock.write_text("paddlepaddle==3.3.1\n")
    before = plan(own)
    before.sources.save()
    lock.write_bytes(b"# why\r\npaddlepaddle==3.3.1  # this one\r\ntqdm==4.0\r\n")
    assert retrained(before, plan(own)) == set()
    lock.write_text("paddlepaddle==3.3.0\n")
    assert retrained(before, plan(own)) == {run for run in ALL if "paddle" in run}


def test_a_longer_run_shares_checkpoints_unless_its_schedule_spans_the_run():
    longer, cosine = (
        {"experiments.base.epochs": 3},
        {"experiments.base.optimizer.schedule.name": "cosine"},
    )
    assert checkpoints(plan()) == checkpoints(
        plan(longer | {"experiments.base.distribute.workers": 2})
    )
    assert checkpoints(plan(cosine)) != checkpoints(plan(cosine | longer))
    assert checkpoints(plan()) != checkpoints(plan({"experiments.base.optimizer.lr": 1}))


def test_an_absent_source_keeps_its_recorded_key_until_a_job_must_read_it():
    before = plan()
    before.sources.save()
    Path("data.npz").unlink()
    assert keys(plan()) == keys(before)
    with pytest.raises(CrosstrainError, match=r"datasets.toy: data.npz: no such file"):
        plan().refuse_absent_files()


def test_frameworks_take_turns_and_swap_the_lead():
    runs = sorted(plan({"seeds": [0, 1]}).of_stage("train"), key=lambda task: task.turn)
    assert "".join(task.spec.job.framework.name[0] for task in runs) == "tptpptpt"


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("training/loop.py", '# A comment.\n"""A docstring."""', set()),
        ("training/loop.py", "X = 1", {"train tensorflow", "train paddle"}),
        ("report/analysis/findings.py", "X = 1", {"report"}),
        ("data/sources/npz.py", "X = 1", {"prepare"}),
        ("backends/paddle/ops.py", "X = 1", {"train paddle", "evaluate paddle"}),
        ("stages/evaluate.py", "X = 1", {"evaluate tensorflow", "evaluate paddle"}),
    ],
)
def test_a_stages_digest_covers_only_the_code_that_it_runs(tmp_path, file, addition, changed):
    package = shutil.copytree(
        PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("*.npz", "*.pyc")
    )
    runs = (
        f"{stage} {each}" for stage in ("train", "evaluate") for each in ("tensorflow", "paddle")
    )
    stages = {name: stage_modules(*name.split()) for name in ("prepare", "report", *runs)}
    code = Code(tmp_path / "memo", package)
    before = {name: code.digest(modules) for name, modules in stages.items()}
    code.save()
    (package / file).write_text(f"{(package / file).read_text()}\n{addition}\n")
    code = Code(tmp_path / "memo", package)
    assert {name for name in stages if code.digest(stages[name]) != before[name]} == changed


def test_code_has_the_same_digest_in_both_versions_of_python():
    found = [
        *Path.home().glob(".pyenv/versions/3.1[12].*/bin/python"),
        *map(shutil.which, ("python3.11", "python3.12")),
    ]
    script = (
        "import sys; from crosstrain.pipeline.code import Code;"
        "modules = ('stages.train', 'stages.prepare', 'stages.report');"
        "print(sys.version_info[1], Code().digest(modules))"
    )
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY / "src")}
    printed = [
        subprocess.run([p, "-c", script], env=variables, capture_output=True, text=True)
        for p in found
        if p
    ]
    digests = dict(done.stdout.split() for done in printed if done.returncode == 0)
    if len(digests) < 2:
        pytest.skip("needs both Python 3.11 and 3.12")
    assert digests["11"] == digests["12"]
