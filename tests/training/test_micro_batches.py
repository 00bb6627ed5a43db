"""Micro-batches and clipping, beyond what the reference traces hold them to."""

import pytest
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import read_rows, tiny_study, write_npz

from crosstrain.errors import CrosstrainError
from crosstrain.training.checkpoints import read_checkpoint

pytestmark = pytest.mark.xdist_group("micro-batches")
CONV, HEAD = {"conv": {"filters": 4, "kernel": 3}}, ["flatten", {"dense": {"units": "classes"}}]
OPTIMIZER = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True, "clip_norm": 0.5}
# Batches of 16, 16 and 2, so the last has fewer rows than there are parts.
PLAIN = tiny_study(
    layers=[CONV, "relu", {"dropout": {"rate": 0.3}}, *HEAD],
    optimizer=OPTIMIZER,
    augment={"flip": True, "crop": 1},
    class_weights="balanced",
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    lab, found = Lab(tmp_path_factory.mktemp("micro")), {}
    write_npz(lab.folder / "data.npz", train=34)
    for preset in PRESETS:
        for parts in (1, 5):
            config = lab.config(PLAIN, micro_batches=parts, execution={"preset": preset})
            found[preset, parts] = lab.train(config, "paddle")
    normed = tiny_study(layers=[CONV, "batch_norm", "relu", *HEAD], optimizer=OPTIMIZER)
    config = lab.config(normed, micro_batches=3)
    probe = lab.probe(config)
    found["parity"] = lab.against(probe, config)
    unclipped = lab.config(normed, micro_batches=3, optimizer=OPTIMIZER | {"clip_norm": 1e9})
    found["unclipped"] = lab.against(probe, unclipped)
    found["whole"] = lab.against(probe, config, ["forgetting_earlier_parts"])
    half = lab.config(
        PLAIN, micro_batches=2, precision="mixed_float16", input={"std": 0.01}, epochs=8
    )
    found["half"] = lab.train(half, "tensorflow")
    lab.run()
    return found


@pytest.mark.parametrize("preset", PRESETS)
def test_without_batch_norm_they_change_nothing(outcomes, preset):
    whole = outcomes[preset, 1]
    assert_same_training(outcomes[preset, 5], whole.losses, whole.weights)
    accuracies = [
        [r["accuracy"] for r in read_rows(outcomes[preset, n].files.steps)] for n in (1, 5)
    ]
    assert accuracies[0] == accuracies[1]


def test_parity_holds_and_catches_a_missing_clip_and_a_lost_part(outcomes):
    assert outcomes["parity"]().outcome == "holds"
    assert outcomes["unclipped"]().failure.quantity.startswith("update")
    assert outcomes["whole"]().failure.quantity.startswith("train_")


def test_an_overflow_in_float16_does_not_stay_in_the_sums(outcomes):
    (last,) = outcomes["half"].checkpoints.glob("step-00000024.safetensors")
    assert 0 < read_checkpoint(last).header.position.updates < 24


def test_a_group_cannot_have_a_norm_of_its_own(tmp_path):
    optimizer = {"name": "sgd", "lr": 1, "groups": {"dense1": OPTIMIZER}}
    with pytest.raises(CrosstrainError, match="one norm over all groups"):
        Lab(tmp_path).config(PLAIN, optimizer=optimizer)
