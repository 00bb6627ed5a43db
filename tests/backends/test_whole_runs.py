"""What every backend owes on every device: the same bytes again, each option, and a profile."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import targets
from harness.group_lab import JobLab, wait_until
from harness.lab import Lab, assert_same_training
from harness.support import read_rows, run, tiny_study, write_npz

from crosstrain.backends import load_info
from crosstrain.training.checkpoints import read_checkpoint

STUDY = tiny_study(
    layers=[
        {"conv": {"filters": 8, "kernel": 3, "bias": False, "l2": 0.01}},
        "batch_norm",
        "relu",
        {"max_pool": {"size": 2}},
        "flatten",
        {"dropout": {"rate": 0.3}},
        {"dense": {"units": "classes"}},
    ],
    augment={"flip": True, "crop": 2},
    input={"mean": [0.4, 0.5, 0.6], "std": 0.3, "size": [9, 12]},
    batch_size=20,  # Four steps an epoch, the last of them smaller.
    epochs=3,
)
FROZEN = {"freeze": ["conv1", "batch_norm1"], "augment": {}}
NEAREST = {"input": {"size": 10, "resize": "nearest"}, "augment": {}}
OPTIONS = {
    "stock": {"execution": {"preset": "stock"}},
    "compiled": {"execution": {"compile": True}},
    "free": {"execution": {"deterministic": False}},
    "profiled": {"execution": {"profile": True}},
    "mixed_float16": {"precision": "mixed_float16"},
    "mixed_bfloat16": {"precision": "mixed_bfloat16"},
    "overflows": {"precision": "mixed_float16", "input": {"std": 0.01}, **FROZEN},
    "frozen": FROZEN,
    "nearest": NEAREST,
}
TARGETS = targets("whole-runs", quick=())


def write_data(folder):
    # An odd number of bytes to an image, which TensorFlow keeps in words of eight.
    write_npz(folder / "data.npz", shape=(7, 9, 3))


@pytest.fixture(scope="module", params=TARGETS)
def runs(request, tmp_path_factory):
    (backend, device), folder = request.param, tmp_path_factory.mktemp("runs")
    lab, found = Lab(folder, device=device), {}
    write_data(folder)

    def train(name, after=None, patch=None, **changes):
        config = lab.config(STUDY, **changes)
        if not load_info(backend).refusal(config.experiment, device):
            checkpoints = found[after].checkpoints if after else None
            found[name] = lab.train(config, backend, checkpoints=checkpoints, patch=patch)

    train("straight")
    train("stopped", patch=["sigterm_at", 6])
    train("elsewhere", patch=["step_runs_elsewhere"], **OPTIONS["stock"])
    train("resident", patch=["examples_reside"], **OPTIONS["stock"])
    train("resident nearest", patch=["examples_reside"], **OPTIONS["stock"], **NEAREST)
    train("stock nearest", **OPTIONS["stock"], **NEAREST)
    train("cached", patch=["features_kept_in", str(folder)], cache_features=True, **FROZEN)
    for name, changes in OPTIONS.items():
        train(name, **changes)
    printed = lab.run()
    train("continued", after="stopped")
    train("again")
    return SimpleNamespace(found=found, device=device, printed=printed + lab.run())


def outcome(runs, name):
    if name not in runs.found:
        pytest.skip("this backend refuses it here")
    assert runs.found[name].files.record.exists(), runs.printed[-4000:]
    return runs.found[name]


@pytest.mark.parametrize("name", ["again", "continued"])
def test_a_rerun_and_a_resumed_run_give_the_same_bytes(runs, name):
    found, straight = outcome(runs, name), outcome(runs, "straight")
    assert len(runs.found["stopped"].losses) == 7
    assert found.losses == straight.losses
    assert found.files.model.read_bytes() == straight.files.model.read_bytes()


@pytest.mark.parametrize(
    ("name", "other"),
    [
        *((name, "straight") for name in ("stock", "compiled", "free", "profiled")),
        ("cached", "frozen"),
        ("nearest", "stock nearest"),
    ],
)
def test_an_option_of_execution_changes_nothing_that_is_learned(runs, name, other):
    expected = outcome(runs, other)
    assert_same_training(outcome(runs, name), expected.losses, expected.weights)


@pytest.mark.parametrize("names", [("resident", "stock"), ("resident nearest", "stock nearest")])
def test_examples_kept_on_the_device_train_as_those_sent_to_it(runs, names):
    kept, sent = (outcome(runs, name) for name in names)
    assert kept.record.tuning == ("training examples kept on the device",)
    assert_same_training(kept, sent.losses, sent.weights)
    # XLA divides by multiplying with a reciprocal, and a GPU may round a quotient otherwise too.
    assert runs.device == "gpu" or kept.record.backend == "jax" or kept.losses == sent.losses


@pytest.mark.parametrize(("name", "rounding"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_mixed_precision_rounds_as_its_type_does(runs, name, rounding):
    mixed, full = outcome(runs, f"mixed_{name}"), outcome(runs, "straight")
    # The first epoch, before an update that overflow skips can part the two runs.
    errors = np.abs(np.divide(mixed.losses, full.losses) - 1)[:4]
    assert rounding / 50 < errors.max() < rounding * 50
    assert {value.dtype.name for value in mixed.weights.values()} == {"float32"}


def test_float16_overflow_skips_the_update_and_lowers_the_scale(runs):
    last = outcome(runs, "overflows").checkpoints / "step-00000012.safetensors"
    position = read_checkpoint(last).header.position
    assert 0 < position.updates < 12
    assert position.loss_scale.value == 2**15 / 2 ** (12 - position.updates)


def test_only_a_run_that_freed_its_kernels_is_marked_as_not_repeatable(runs):
    assert "nondeterministic" in outcome(runs, "free").record.marks
    assert "nondeterministic" not in outcome(runs, "straight").record.marks


def test_a_profile_has_the_frameworks_own_trace_of_its_matrix_products(runs):
    folder = outcome(runs, "profiled").files.profile
    traces = [file for file in folder.rglob("*") if file.suffix in (".json", ".pb")]
    content = b"".join(file.read_bytes() for file in traces).lower()
    assert any(word in content for word in (b"matmul", b"addmm", b"dot", b"gemm"))


def test_a_step_that_ran_on_another_device_fails_and_records_nothing(runs):
    assert f"was set up for the {runs.device.upper()}, and ran on the" in runs.printed
    assert not runs.found["elsewhere"].files.record.exists()


def test_a_run_records_its_device_and_only_the_versions_that_are_installed(runs):
    record, on_gpu = outcome(runs, "straight").record, runs.device == "gpu"
    assert record.placement.device == runs.device
    assert record.backend in record.versions
    assert all(version[0].isdigit() for version in record.versions.values())
    assert ("cudnn" in record.versions) == bool(record.usage.peak_device_memory_mb) == on_gpu


@pytest.mark.parametrize("target", targets("killed", quick=()))
def test_a_job_that_is_killed_goes_on_to_the_same_bytes(target, tmp_path):
    lab = JobLab(tmp_path, device=target.device)
    write_data(tmp_path)
    options = {"epochs": 150, "checkpoint_every": 40, "execution": {"device": target.device}}
    killed, unbroken = (lab.train(lab.config(STUDY, **options), target.backend) for _ in range(2))
    with lab.started(0) as job:
        wait_until(lambda: job.poll() is not None or any(killed.checkpoints.glob("step-*")))
        assert job.poll() is None, job.stdout.read()
    assert not killed.files.record.exists()
    assert "resuming from step" in run(lab.command(0), cwd=tmp_path).stdout
    run(lab.command(1), cwd=tmp_path)
    assert killed.files.model.read_bytes() == unbroken.files.model.read_bytes()
    assert len(read_rows(killed.files.steps)) == 600
    assert json.loads(killed.files.record.read_text())["placement"]["device"] == target.device
