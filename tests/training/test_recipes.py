"""Recipes in whole runs: resuming, lengthening, and the settings that they combine with."""

from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import targets
from harness.group_lab import GroupLab
from harness.lab import TRACES, Lab, assert_same_training, trace_config
from harness.support import read_rows
from safetensors.numpy import load_file

from crosstrain.training.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow
# Its epochs have three steps. The third epoch is the best, and the run stops after the fifth.
(TRACE,) = (each for each in TRACES if each.name == "rmsprop-ema-best-epoch")
AUGMENT = {"flip": True, "crop": 1, "resized_crop": [0.5, 1], "mixup": 0.4}
STEADY = {"name": "rmsprop", "lr": 0.01, "momentum": 0.5}


def step_file(outcome, step):
    return outcome.checkpoints / f"step-{step:08d}.safetensors"


def assert_identical(outcome, expected):
    assert outcome.files.model.read_bytes() == expected.files.model.read_bytes()
    assert outcome.losses == expected.losses
    assert val_losses(outcome) == val_losses(expected)
    assert ending(outcome) == ending(expected)


def val_losses(outcome):
    return [row["val_loss"] for row in read_rows(outcome.files.epochs)]


def ending(outcome):
    return outcome.record.kept_epoch, outcome.record.steps, outcome.record.stopped_early


@pytest.fixture(scope="module", params=targets("recipes"))
def runs(request, tmp_path_factory):
    backend, device = request.param
    lab, runs = Lab(tmp_path_factory.mktemp("recipes"), device=device), SimpleNamespace()

    def train(after=None, patch=None, **changes):
        config, checkpoints = trace_config(lab, TRACE, **changes), after and after.checkpoints
        return lab.train(config, backend, checkpoints=checkpoints, patch=patch)

    every_step = {"checkpoint_every": 1, "keep_checkpoints": "all"}
    runs.straight = train(**every_step)
    runs.remade = train(runs.straight)
    for step in (4, 11, 15):
        stopped = train(patch=["sigterm_at", step], keep_checkpoints=1)
        setattr(runs, f"from_{step}", train(stopped, keep_checkpoints=1))
    runs.plain = train(keep="last", patience=None, **every_step)
    runs.adopted = train(resume_from=str(step_file(runs.straight, 11)))
    runs.from_plain = train(resume_from=str(step_file(runs.plain, 9)))
    runs.past_the_best = train(resume_from=str(step_file(runs.plain, 12)), patience=None)
    runs.unaveraged = train(ema=None, keep="last", patience=None)

    varied = {"augment": AUGMENT, "optimizer": STEADY, "patience": None, "epochs": 4}
    runs.augmented = train(**varied)
    runs.augmented_on = train(train(patch=["sigterm_at", 5], **varied), **varied)
    runs.lengthened = train(train(**varied | {"max_steps": 5}), **varied)
    varied["augment"] = AUGMENT | {"resized_crop": None}
    runs.on_host, runs.resident = train(**varied), train(patch=["examples_reside"], **varied)

    frozen = {"freeze": ["stem", "batch_norm1"], "optimizer": STEADY}
    cache = ["features_kept_in", str(lab.folder)]
    runs.frozen, runs.cached = train(**frozen), train(patch=cache, cache_features=True, **frozen)
    lab.run()
    return runs


def test_the_record_says_which_epoch_was_kept_and_that_the_run_stopped(runs):
    assert ending(runs.straight) == (3, 15, True)
    assert ending(runs.plain) == (None, 24, False)


@pytest.mark.parametrize("name", ["from_4", "from_11", "from_15", "adopted", "from_plain"])
def test_a_run_resumes_to_the_same_bytes_before_and_after_its_best_epoch(runs, name):
    assert_identical(getattr(runs, name), runs.straight)


def test_a_run_that_stopped_early_is_remade_without_a_step(runs):
    assert_identical(runs.remade, runs.straight)
    assert "resumed" not in runs.remade.record.marks


def test_the_best_epoch_outlives_its_checkpoint(runs):
    assert list(runs.from_11.checkpoints.iterdir()) == [step_file(runs.from_11, 15)]


def test_an_epoch_before_a_checkpoint_that_lacks_its_weights_is_not_kept(runs):
    scores = [float(row["val_accuracy"]) for row in read_rows(runs.plain.files.epochs)]
    kept = 4 + int(np.argmax(scores[3:]))
    assert runs.past_the_best.record.kept_epoch == kept
    slots = read_checkpoint(step_file(runs.plain, 3 * kept)).state.slots
    for name, value in runs.past_the_best.weights.items():
        np.testing.assert_array_equal(value, slots[f"{name}:ema"])


def test_the_average_is_scored_and_does_not_change_training(runs):
    assert runs.plain.losses == runs.unaveraged.losses
    assert not set(val_losses(runs.plain)) & set(val_losses(runs.unaveraged))


def test_augmented_runs_resume_and_lengthen_to_the_same_bytes(runs):
    assert_identical(runs.augmented_on, runs.augmented)
    assert_identical(runs.lengthened, runs.augmented)


def test_examples_on_the_device_are_mixed_as_on_the_host(runs):
    assert "training examples kept on the device" in runs.resident.record.tuning
    assert_same_training(runs.resident, runs.on_host.losses, runs.on_host.weights)


def test_cached_features_keep_the_same_epoch_and_frozen_layers_stay_exact(runs):
    assert_same_training(runs.cached, runs.frozen.losses, runs.frozen.weights)
    assert ending(runs.cached) == ending(runs.frozen)
    start = load_file(TRACE / "initial.safetensors")
    moved = {name for name, value in runs.cached.weights.items() if (value != start[name]).any()}
    assert moved == {"head.weight", "head.bias"}


@pytest.mark.parametrize("framework", ["paddle", "torch", "jax"])
def test_parity_holds_under_every_recipe(tmp_path, framework):
    lab = Lab(tmp_path)
    config = trace_config(lab, TRACE, augment=AUGMENT)
    record = lab.against(lab.probe(config), config, framework=framework)
    lab.run()
    assert record().outcome == "holds", record().failure


def test_a_step_that_float16_skips_leaves_rmsprop_finite(tmp_path):
    lab = Lab(tmp_path)
    changes = {"precision": "mixed_float16", "input": {"std": 0.01}, "freeze": ["batch_norm1"]}
    outcome = lab.train(trace_config(lab, TRACE, patience=None, **changes), "tensorflow")
    lab.run()
    last = read_checkpoint(step_file(outcome, 24))
    assert 0 < last.header.position.updates < 24
    assert all(np.isfinite(value).all() for _, value in last.state.items())


def test_parameter_servers_average_keep_and_stop(tmp_path):
    lab = GroupLab(tmp_path)
    config = trace_config(lab, TRACE, distribute={"strategy": "parameter_server"})
    outcome = lab.train(config, "tensorflow")
    lab.run()
    assert ending(outcome) == (3, 15, True)
    final = load_file(TRACE / "final.safetensors")
    for name, value in outcome.weights.items():
        np.testing.assert_allclose(value, final[name], rtol=0, atol=5e-5, err_msg=name)
