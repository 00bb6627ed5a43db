"""Each health check passes on sound workers, and fails on the fault that is planted for it."""

import json
import sys

import pytest
from harness.backends import targets
from harness.lab import Lab
from harness.support import read_rows, run, tiny_study, write_npz

from crosstrain.bundle import MACHINE_STUDIES
from crosstrain.data.digests import Digests
from crosstrain.pipeline.keys import Inputs, experiment_keys
from crosstrain.study.loading import load_study
from crosstrain.timing import health_checks
from crosstrain.timing.stress import Readings, StressJob, Workload

ANSWERS = json.loads((MACHINE_STUDIES / "answers.json").read_text())["losses"]


def answers_of(config, folder):
    source = Digests(folder / "digests").of_source(config.dataset)
    return ANSWERS[experiment_keys(config, Inputs(source=source)).job]


def stress(lab, configs, backend="paddle", patch=None, load_s=0):
    """Return a reader of the readings."""
    shared = [lab.shared(config, backend, 0) for config in configs]
    workloads = [Workload(**{k: each[k] for k in Workload.model_fields}) for each in shared]
    output = shared[0]["graph"].with_name("readings.json")
    lab.add(StressJob(**shared[0], workloads=workloads, load_s=load_s, output=output), patch)
    return lambda: Readings.read(output)


def test_both_devices_workloads_have_their_answers(tmp_path):
    configs = [s for file in MACHINE_STUDIES.glob("*.yaml") for s in load_study(file).configs]
    assert len({tuple(answers_of(config, tmp_path)) for config in configs}) == len(ANSWERS) == 6


@pytest.mark.parametrize("target", targets("health", quick=("paddle",)))
def test_the_stored_answers_hold_and_a_slightly_wrong_product_is_caught(tmp_path, target):
    lab = Lab(tmp_path, device=target.device)
    configs = load_study(MACHINE_STUDIES / f"{target.device}.yaml").configs
    sound = stress(lab, configs, target.backend)
    faulty = stress(lab, configs[-1:], target.backend, ["inexact_inputs"])
    lab.run()
    answers = {config.name: answers_of(config, tmp_path) for config in configs}
    assert health_checks.check_arithmetic({"sound": sound()}, answers).ok
    assert 1 < sound().product_gflop_per_s < 1e6
    check = health_checks.check_arithmetic({"sound": sound(), "faulty": faulty()}, answers)
    assert not check.ok and check.detail.endswith("see dense in faulty")


def test_a_loss_that_is_no_number_fails():
    readings = Readings(
        digest="", losses={"a": (1, float("nan"))}, product_gflop_per_s=1, speeds=()
    )
    assert not health_checks.check_arithmetic({"x": readings}, {"a": (1, 1)}).ok


@pytest.fixture(scope="module")
def readings(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("health"))
    write_npz(lab.folder / "data.npz")
    configs = [lab.config(tiny_study())]
    found = {
        "steady": stress(lab, configs, patch=["paced", 0.05, 0], load_s=2),
        "twin": stress(lab, configs, patch=["paced", 0.05, 0], load_s=2),
        "fading": stress(lab, configs, patch=["paced", 0.02, 0.002], load_s=2),
        "slow": stress(lab, configs, patch=["paced", 0.08, 0], load_s=2),
        "flaky": stress(lab, configs, patch=["one_random_bit"]),
    }
    lab.run()
    return {name: read() for name, read in found.items()}


@pytest.mark.xdist_group("health")
def test_a_rerun_that_differs_by_one_bit_of_one_input_fails(readings):
    assert health_checks.check_rerun({"x": readings["steady"]}, {"x": readings["twin"]}).ok
    assert not health_checks.check_rerun({"x": readings["steady"]}, {"x": readings["flaky"]}).ok


@pytest.mark.xdist_group("health")
def test_speed_that_fades_under_load_fails(readings):
    assert health_checks.check_load({"steady": readings["steady"]}, 2).ok
    check = health_checks.check_load({name: readings[name] for name in ("steady", "fading")}, 2)
    assert not check.ok and "fading ran at" in check.detail


@pytest.mark.xdist_group("health")
def test_one_slow_gpu_fails(readings):
    assert health_checks.check_alike({name: readings[name] for name in ("steady", "twin")}).ok
    check = health_checks.check_alike({name: readings[name] for name in ("steady", "slow", "twin")})
    assert not check.ok and check.detail.startswith("slow ran at")


@pytest.mark.slow
def test_the_command_scores_this_machine_and_checks_its_health(tmp_path):
    script = (
        "import sys; from crosstrain.cli import main\n"
        "from crosstrain.cli.commands import benchmark\n"
        "real = benchmark.run_study\n"
        "benchmark.run_study = lambda s, c, *more: real(s, c | {'timing.budget': '1'}, *more)\n"
        "print('status', main(sys.argv[1:]))"
    )
    options = ["my rack", "--frameworks", "paddle", "--hardware", "Rack: 7", "--device", "cpu"]
    said = run([sys.executable, "-c", script, "benchmark", *options], cwd=tmp_path).stdout
    results = tmp_path / "my rack" / "results" / "machine"
    summary = json.loads((results / "summary.json").read_text())
    score = summary["score"]["paddle"]
    assert score["interval"][0] < score["mean"] < score["interval"][1]
    assert list(score["parts"]) == ["convolutional", "depthwise", "dense"]
    assert 0.01 < score["share"]["mean"] < 1
    checks = {each["check"]: each["ok"] for each in summary["health"]}
    # Other tests come and go on these cores, so the speed may well not hold.
    assert f"status {0 if checks.pop('sustained speed') else 3}" in said
    assert checks == {"arithmetic": True, "rerun": True}
    assert {row["hardware"] for row in read_rows(results / "runs.csv")} == {"Rack: 7"}
