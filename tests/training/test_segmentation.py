"""Segmentation's loss and scores, against figures worked by hand and against plain PyTorch."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import read_rows
from PIL import Image
from safetensors.numpy import save_file

from crosstrain.data.mask_pictures import as_picture, predicted_mask
from crosstrain.objectives.segmentation import Segmentation

TRAIN, BATCH, EPOCHS = 20, 8, 4


def test_scores_come_from_the_whole_splits_counts_of_labelled_pixels():
    true = np.uint8([[[0, 0, 1, 1]], [[0, 255, 255, 255]], [[255] * 4]])
    predicted = np.array([[[0, 1, 1, 1]], [[0, 2, 2, 2]], [[2] * 4]])
    objective = Segmentation(3, (1, 4), ignore=255)
    judged = objective.judge({"outputs": np.eye(3)[predicted] * math.log(2)}, {"labels": true})
    scores = objective.scores(judged, true)
    # Class 2 is neither there nor predicted on a labelled pixel, so it is in no mean.
    assert (scores.miou, scores.dice) == pytest.approx((2 / 3, 4 / 5))
    assert scores.loss == pytest.approx((4 * math.log(2) + math.log(4)) / 5)
    assert math.isnan(objective.scores(judged[2:], true[2:]).miou)


def test_pictures_are_made_from_either_layout():
    scores = np.random.default_rng(0).normal(size=(3, 4, 5))
    for outputs in (scores, scores.transpose(1, 2, 0)):
        np.testing.assert_array_equal(predicted_mask(outputs, (4, 5), 3), scores.argmax(0))
        assert as_picture(outputs, (4, 5)).shape == (4, 5, 3)
    for outputs in (scores[:1], 1 / (1 + np.exp(-scores[0]))):
        np.testing.assert_array_equal(predicted_mask(outputs, (4, 5), 2), scores[0] > 0)
    assert predicted_mask(scores, (4, 5), 2) is None and predicted_mask(scores, (5, 5), 3) is None


def write_data(folder):
    """A pixel's brightest channel is its class. Each image has its own share of ignored pixels."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (TRAIN + 7, 6, 10, 3), np.uint8)
    is_ignored = rng.random(images.shape[:3]) < rng.random((len(images), 1, 1))
    masks = np.uint8(np.where(is_ignored, 255, images.argmax(3)))
    masks[1] = 255
    for kind, arrays in (("images", images), ("masks", masks)):
        for n, values in enumerate(arrays):
            (split := folder / kind / ("train" if n < TRAIN else "test")).mkdir(0o777, True, True)
            Image.fromarray(values).save(split / f"{n:02}.png")
    np.savez(folder / "arrays.npz", images=images, masks=masks)
    shapes = {"conv1.weight": (8, 3, 3, 3), "conv1.bias": (8,)}
    shapes |= {"conv2.weight": (3, 8, 1, 1), "conv2.bias": (3,)}
    start = {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    save_file(start, folder / "start.safetensors")


@pytest.mark.slow
def test_every_framework_trains_and_scores_as_plain_pytorch_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    oracle = Path(__file__).with_name("segmentation_oracle.py")
    printed = run_script(Target("torch", "cpu"), oracle, TRAIN, BATCH, EPOCHS, cwd=tmp_path)
    expected = json.loads(printed.splitlines()[-1])
    layers = [{"conv": {"filters": 8, "kernel": 3, "padding": "same"}}, "relu"]
    experiment = {"dataset": "d", "model": "m", "optimizer": {"name": "sgd", "lr": 0.5}}
    experiment |= {"batch_size": BATCH, "epochs": EPOCHS, "eval_batch_size": 3, "shuffle": False}
    study = {
        "name": "masks",
        "frameworks": ["torch"],
        "seeds": [0],
        "datasets": {"d": {"folder": "images", "masks": "masks"}},
        "models": {"m": {"layers": [*layers, {"conv": {"filters": "classes", "kernel": 1}}]}},
        "experiments": {"e": experiment | {"weights": "start.safetensors", "label_smoothing": 0.1}},
    }
    lab = Lab(tmp_path)
    outcomes = [
        lab.train(lab.config(study, micro_batches=parts), framework, evaluate=True)
        for framework in ("tensorflow", "paddle", "torch", "jax")
        for parts in (1, 3)
    ]
    lab.run()
    for outcome in outcomes:
        np.testing.assert_allclose(outcome.losses, expected["losses"], rtol=1e-5)
        last = read_rows(outcome.files.epochs)[-1]
        for name, value in expected["scores"].items():
            assert outcome.evaluation.test.value(name) == pytest.approx(value, rel=1e-5)
            assert float(last[f"val_{name}"]) == pytest.approx(value, rel=1e-5)
        assert last["train_miou"] == read_rows(outcome.files.steps)[0]["dice"] == ""
        assert np.load(outcome.files.mistakes).shape == (6, 3, 6, 10, 3)
