"""Real parameter servers. Each team costs five TensorFlow processes, so there are only two."""

import json

import pytest
from harness.group_lab import JobLab
from harness.lab import assert_same_training, trace_config
from harness.support import (
    REPOSITORY,
    crosstrain,
    read_rows,
    run,
    tiny_study,
    write_npz,
    write_study,
)
from safetensors.numpy import load_file

from crosstrain.errors import CrosstrainError
from crosstrain.launch.specs import refuse_unsupported
from crosstrain.pipeline.code import Code, stage_modules
from crosstrain.study.schema import Framework

SERVED = {"strategy": "parameter_server"}


@pytest.mark.slow
def test_one_worker_on_two_servers_continues_a_reference_trace_exactly(tmp_path):
    """With one worker no gradient is stale, so the independent trace is the right answer."""
    lab, trace = JobLab(tmp_path), REPOSITORY / "tests/reference/residual-batch-norm-groups"
    begun = lab.train(trace_config(lab, trace, max_steps=4), "paddle")
    run(lab.command(), cwd=tmp_path)
    changes = {"distribute": SERVED | {"servers": 2}, "execution": {"preset": "stock"}}
    config = trace_config(lab, trace, **changes)
    outcome = lab.train(config, "tensorflow", checkpoints=begun.checkpoints)
    assert "resuming from step 4" in run(lab.command(), cwd=tmp_path).stdout

    expected = json.loads((trace / "expected.json").read_text())
    assert_same_training(outcome, expected["step_losses"], load_file(trace / "final.safetensors"))
    epochs = read_rows(outcome.files.epochs)
    assert [(row["epoch"], row["step"]) for row in epochs] == [("1", "4"), ("2", "8"), ("3", "12")]
    assert float(epochs[-1]["val_loss"]) == pytest.approx(expected["test_loss"], rel=1e-5)


@pytest.mark.slow
def test_two_workers_learn_and_leave_the_files_of_any_run(tmp_path):
    lab = JobLab(tmp_path)
    write_npz(tmp_path / "data.npz", train=100)
    layers = ["flatten", {"dropout": {"rate": 0.1}}, {"dense": {"units": "classes"}}]
    study = tiny_study(layers=layers, epochs=8, augment={"flip": True}, checkpoint_every=10)
    outcome = lab.train(lab.config(study, distribute=SERVED | {"workers": 2}), "tensorflow")
    run(lab.command(), cwd=tmp_path)

    steps, epochs = read_rows(outcome.files.steps), read_rows(outcome.files.epochs)
    assert [int(row["samples"]) for row in steps] == ([16] * 6 + [4]) * 8
    assert [int(row["step"]) for row in epochs] == list(range(7, 57, 7))
    assert float(epochs[-1]["val_accuracy"]) > 0.9
    assert outcome.weights.keys() == {"dense1.weight", "dense1.bias"}
    assert (outcome.checkpoints / "step-00000056.safetensors").exists()
    assert "asynchronous" in outcome.record.marks
    assert outcome.record.placement.workers == 2
    # Five TensorFlow processes, and none is smaller than 200 MB.
    assert outcome.record.usage.peak_memory_mb > 5 * 200


def test_paddle_is_refused_before_any_job_starts(tmp_path):
    write_npz(tmp_path / "data.npz")
    write_study(tmp_path, tiny_study(("tensorflow", "paddle"), distribute=SERVED))
    printed = crosstrain("run", "study.yaml", cwd=tmp_path, succeeds=False).stdout
    assert "experiments.base.distribute.strategy: Paddle's wheel has no parameter server" in printed
    assert not list(tmp_path.glob("results/*/logs"))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"execution": {"xla": True}}, "execution.xla"),
        ({"execution": {"profile": True}}, "execution.profile"),
        ({"cache_features": True}, "cache_features"),
    ],
)
def test_what_servers_cannot_do_is_refused_by_its_key(tmp_path, changes, key):
    config = JobLab(tmp_path).config(tiny_study(distribute=SERVED), **changes)
    with pytest.raises(CrosstrainError, match=f"experiments.base.{key}: .*parameter servers"):
        refuse_unsupported(config, Framework(name="tensorflow", backend="tensorflow"), None)


def test_the_servers_code_is_in_a_runs_digest():
    hashed = Code().closure(stage_modules("train", "tensorflow"))
    assert {"stages.train_on_servers", "training.servers", "backends.tensorflow.servers"} <= set(
        hashed
    )
