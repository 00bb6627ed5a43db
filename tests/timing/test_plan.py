"""Who contends, and in which job."""

import pytest
from harness.support import tiny_study, write_npz, write_study

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import load_study

BOTH = ("tensorflow", "paddle")


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz")

    def plan(frameworks=("paddle",), deployment=None, top=None, **experiments):
        study = tiny_study(frameworks) | {"timing": True} | (top or {})
        study["experiments"] |= {n: {"extends": "base"} | e for n, e in experiments.items()}
        return Plan(load_study(write_study(tmp_path, study)), "", deployment)

    return plan


def contenders(plan, twins=False):
    jobs = (planned.spec.job for planned in plan.of_stage("timing"))
    own = ((each for each in job.members if each.is_stock_twin == twins) for job in jobs)
    return [[f"{each.config.name}/{each.framework.name}" for each in members] for members in own]


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": {"lr": 0.5, "beta2": 0.9, "schedule": {"name": "cosine"}}},
        {"epochs": 9, "max_steps": 5, "checkpoint_every": 2, "target_accuracy": 0.5},
        {"input": {"mean": 0.3}},
        {"sweep": {"optimizer.lr": [0.1, 0.2]}},
    ],
)
def test_what_cannot_change_speed_is_timed_once(planned, change):
    assert contenders(planned(BOTH, other=change)) == [["base/tensorflow", "base/paddle"]]
    assert contenders(planned(other=change)) == []


@pytest.mark.parametrize(
    "change",
    [
        {"batch_size": 8},
        {"optimizer": {"name": "sgd"}},
        {"augment": {"flip": True}},
        {"input": {"size": 16}},
        {"freeze": "conv1"},
        {"execution": {"preset": "stock"}},
        {"execution": {"threads": 1}},
        {"distribute": {"workers": 2}},
    ],
)
def test_what_can_change_speed_makes_a_contender(planned, change):
    assert contenders(planned(other=change)) == [["base/paddle", "other/paddle"]]


def test_a_sweep_of_coefficients_shares_one_contender_but_for_zero(planned):
    plan = planned(
        BOTH,
        decay={"optimizer": {"name": "adamw"}, "sweep": {"optimizer.weight_decay": [0, 0.1, 0.2]}},
    )
    assert len(contenders(plan)[0]) == 2 * 3


def test_frameworks_under_tuned_also_contend_under_stock_in_the_same_job(planned):
    plan = planned(BOTH)
    (job,) = (each.spec.job for each in plan.of_stage("timing"))
    presets = {each.key: each.config.experiment.execution.preset for each in job.members}
    assert [[presets[key] for key in each] for each in job.contrasts] == [
        ["tuned"] * 2,
        ["stock"] * 2,
    ]
    assert len(plan.of_stage("train")) == 2


def test_an_experiment_that_is_stock_already_is_not_timed_twice(planned):
    plan = planned(BOTH, plain={"execution": {"preset": "stock"}})
    assert len(contenders(plan)[0]) == 4 and contenders(plan, twins=True) == [[]]
    index = plan.report.spec.job.index.timing
    assert index.stock == {"base": index.contenders["plain"]}


def test_timing_false_and_a_study_with_nothing_to_compare_leave_it_out(planned):
    assert contenders(planned(BOTH, top={"timing": False})) == contenders(planned()) == []


def test_each_kind_of_machine_gets_one_job_and_its_share_of_the_budget(planned):
    plan = planned(BOTH, big={"execution": {"resources": {"slurm_partition": "big"}}})
    assert contenders(plan) == [
        ["base/tensorflow", "base/paddle"],
        ["big/tensorflow", "big/paddle"],
    ]
    assert [planned.spec.job.budget_share for planned in plan.of_stage("timing")] == [0.5, 0.5]


def test_a_pod_holds_one_framework(planned):
    plan = planned(
        BOTH, Deployment(executor="kubernetes"), stock={"execution": {"preset": "stock"}}
    )
    assert contenders(plan) == [
        ["base/tensorflow", "stock/tensorflow"],
        ["base/paddle", "stock/paddle"],
    ]
    assert [each.environment.name for each in plan.of_stage("timing")] == list(BOTH)


def test_workers_on_several_machines_are_left_to_the_seeds_with_the_reason(planned):
    plan = planned(BOTH, wide={"distribute": {"workers": 2, "launcher": "slurm"}})
    assert contenders(plan) == [["base/tensorflow", "base/paddle"]]
    assert plan.report.spec.job.index.timing.untimed == {
        "wide": "its workers run on several machines"
    }


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ({"timing": {"precision": 3}}, "timing.precision: should be less than 0.5"),
        ({"timing": {"budget": 0}}, "timing.budget: should be greater than 0"),
        ({"timing": {"budgt": 9}}, 'timing.budgt: unknown key; did you mean "budget"'),
        ({"timing": "off"}, "timing: expected false or"),
        ({"display_names": {"padle": "Paddle"}}, 'did you mean "paddle"'),
        ({"benchmark": 1}, "base is none of the fixed workloads"),
    ],
)
def test_a_wrong_key_names_its_place_and_cause(planned, top, words):
    with pytest.raises(CrosstrainError, match=words):
        planned(top=top)
