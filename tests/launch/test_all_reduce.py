"""Two and three workers learn what one does. One process group of each size does every case."""

import json

import pytest
from harness.backends import targets
from harness.group_lab import GroupLab
from harness.lab import PRESETS, TRACES, assert_same_training, trace_config
from harness.support import read_rows, tiny_study, write_npz
from safetensors.numpy import load_file

SIZES = (2, 3)
LAYERS = [
    {"conv": {"filters": 4, "kernel": 3, "bias": False}},
    "batch_norm",
    "relu",
    {"max_pool": {"size": 2}},
    {"dropout": {"rate": 0.25}},
    "flatten",
    {"dense": {"units": 8, "l2": 0.01}},
    "relu",
    {"dropout": {"rate": 0.25}},
    {"dense": {"units": "classes"}},
]
# Batches of 7, 7 and 1: no group divides them evenly, and the last leaves workers with nothing.
# With two test images, one of three workers has none to score.
AWKWARD = tiny_study(
    layers=LAYERS,
    batch_size=7,
    epochs=3,
    augment={"flip": True, "crop": 1},
    optimizer={"name": "sgd", "lr": 0.02, "momentum": 0.9},
)
TRAIN, TEST = 15, 2


@pytest.fixture(scope="module", params=targets("all-reduce", devices=["cpu"], quick=["paddle"]))
def outcomes(request, tmp_path_factory):
    framework, lab = request.param.backend, GroupLab(tmp_path_factory.mktemp("all-reduce"))
    write_npz(lab.folder / "data.npz", train=TRAIN, test=TEST)
    found = {
        "folder": lab.folder,
        "alone": lab.train(lab.config(AWKWARD), framework, evaluate=True),
    }
    relay = lab.folder / "relay"
    for workers, preset in zip(SIZES, PRESETS, strict=True):
        process_group = {"distribute": {"workers": workers}, "execution": {"preset": preset}}
        for trace in TRACES:
            for each in PRESETS if workers == 2 else [preset]:
                config = trace_config(lab, trace, **process_group | {"execution": {"preset": each}})
                found[trace, workers, each] = lab.train(config, framework, evaluate=True)
        config = lab.config(AWKWARD, **process_group)
        found["awkward", workers] = lab.train(config, framework, evaluate=True)
        stop = ("sigterm_at", 5) if workers == SIZES[0] else None
        found["relay"] = lab.train(config, framework, checkpoints=relay, patch=stop)
    found["printed"] = lab.run()
    return found


@pytest.mark.parametrize(("workers", "preset"), [(2, "tuned"), (2, "stock"), (3, "stock")])
@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_workers_match_the_independent_implementation(outcomes, trace, workers, preset):
    outcome = outcomes[trace, workers, preset]
    expected = json.loads((trace / "expected.json").read_text())
    assert_same_training(outcome, expected["step_losses"], load_file(trace / "final.safetensors"))
    assert outcome.evaluation.test.loss == pytest.approx(expected["test_loss"], rel=1e-5)
    assert outcome.evaluation.test.accuracy == pytest.approx(expected["accuracy"])
    assert outcome.record.placement.workers == workers


@pytest.mark.parametrize("workers", SIZES)
def test_uneven_and_empty_shares_with_dropout_augmentation_and_batch_norm(outcomes, workers):
    outcome, alone = outcomes["awkward", workers], outcomes["alone"]
    assert_same_training(outcome, alone.losses, alone.weights)
    rows, own = read_rows(outcome.files.steps), read_rows(alone.files.steps)
    assert [int(row["samples"]) for row in rows] == [7, 7, 1] * 3
    assert [row["accuracy"] for row in rows] == [row["accuracy"] for row in own]


@pytest.mark.parametrize("workers", SIZES)
def test_sharded_evaluation_counts_every_image_once(outcomes, workers):
    scores, alone = outcomes["awkward", workers].evaluation.test, outcomes["alone"].evaluation.test
    assert scores.samples == sum(count for *_, count in scores.confusion) == TEST
    assert scores.confusion == alone.confusion
    assert scores.loss == pytest.approx(alone.loss, rel=1e-5)


def test_one_worker_stops_all_and_another_number_of_workers_goes_on(outcomes):
    assert outcomes["printed"].count("with a checkpoint saved at step 6") == SIZES[0]
    assert "resumed" in outcomes["relay"].record.marks
    assert_same_training(outcomes["relay"], outcomes["alone"].losses, outcomes["alone"].weights)


def test_local_workers_listen_on_loopback_only(outcomes):
    files = outcomes["folder"].glob("listeners-*.json")
    listeners = [each for file in files for each in json.loads(file.read_text())]
    assert len(listeners) >= len(SIZES)
    assert [each for each in listeners if each[0] != "127.0.0.1" and each[1] != "lo"] == []
