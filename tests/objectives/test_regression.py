"""A regression's data, and its training against NumPy."""

import numpy as np
import pytest
from harness.backends import targets
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import tiny_study
from PIL import Image
from safetensors.numpy import save_file

from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import open_split
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.keys import Inputs, experiment_keys
from crosstrain.study.datasets import Dataset

STUDY = tiny_study(
    layers=["flatten", {"dense": {"units": "classes"}}],
    objective="regression",
    optimizer={"name": "sgd", "lr": 0.05},
    shuffle=False,
)


@pytest.mark.parametrize("target", targets("regression"))
def test_training_on_images_is_gradient_descent_on_the_mean_squared_error(tmp_path, target):
    random, lab = np.random.default_rng(0), Lab(tmp_path, device=target.device)
    images, y = random.integers(0, 256, (40, 3, 3), np.uint8), random.normal(20, 5, (40, 2))
    np.savez(
        tmp_path / "data.npz", x_train=images, y_train=y, x_test=images[::-3], y_test=y[::-3] + 1
    )
    weight, bias = random.standard_normal((2, 9), np.float32), np.zeros(2, np.float32)
    save_file({"dense1.weight": weight, "dense1.bias": bias}, tmp_path / "start.safetensors")
    outcomes = [
        lab.train(config, target.backend, evaluate=True)
        for preset in PRESETS
        for config in [lab.config(STUDY, weights="start.safetensors", execution={"preset": preset})]
    ]
    lab.run()
    x, losses = images.reshape(40, 9) / 255, []
    for start in (0, 16, 32) * 2:
        rows = slice(start, start + 16)
        errors = x[rows] @ weight.T + bias - y[rows]
        losses.append(np.square(errors).mean())
        slope = 0.05 * 2 * errors / errors.size
        weight, bias = weight - slope.T @ x[rows], bias - slope.sum(0)
    errors = x[::-3] @ weight.T + bias - y[::-3] - 1
    for outcome in outcomes:
        assert_same_training(outcome, losses, {"dense1.weight": weight, "dense1.bias": bias})
        test = outcome.evaluation.test
        expected = np.sqrt(np.square(errors).mean()), np.abs(errors).mean()
        assert (test.rmse, test.mae) == pytest.approx(expected, 1e-5)


def targets_of(tmp_path, table, **options):
    (tmp_path / "table.csv").write_text(table, encoding="utf-8")
    prepare(
        Dataset(csv=tmp_path / "table.csv", **options), tmp_path / "out", objective="regression"
    )
    return [
        open_split(tmp_path / "out", split).labels.ravel().tolist() for split in ("train", "test")
    ]


def test_a_table_of_images_may_have_decimal_commas(tmp_path):
    for number in range(3):
        Image.new("L", (4, 4), number).save(tmp_path / f"{number}.png")
    table = "path;age;split\n0.png;3,5;train\n1.png;−1e2;train\n2.png;0,125;test\n"
    assert targets_of(tmp_path, table, columns={"label": "age"}) == [[3.5, -100], [0.125]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1,250", "may be a fraction or thousands"),
        ("NaN", "not a finite"),
        ("3 kg", "not a finite"),
    ],
)
def test_a_doubtful_number_is_refused_with_its_line(tmp_path, cell, message):
    with pytest.raises(CrosstrainError, match=f"line 3: .*{message}"):
        targets_of(tmp_path, f"a;label\n1;2\n2;{cell}\n", columns={"features": "a"})


def test_a_row_of_totals_is_refused(tmp_path):
    with pytest.raises(CrosstrainError, match="line 4: this last row seems to hold totals"):
        targets_of(tmp_path, "id,a,label\nx,1,2\ny,2,3\nTotal,3,5\n", columns={"features": "a"})
    targets_of(tmp_path, "id,a,label\nsum,1,2\ny,2,3\nsum,3,5\n", columns={"features": "a"})


def test_its_split_is_not_stratified_and_its_data_has_a_key_of_its_own(tmp_path):
    table = "a,label\n" + "".join(f"{n},{n}\n" for n in range(20))
    train, test = targets_of(tmp_path, table, columns={"features": "a"})
    assert (len(test), sorted(train + test)) == (4, list(range(20)))
    configs = (
        Lab(tmp_path).config(STUDY, objective=o) for o in ("regression", "classification", None)
    )
    own, named, usual = (experiment_keys(each, Inputs(source="")) for each in configs)
    assert named == usual and own.data != usual.data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label_smoothing": 0.1}, "label_smoothing: does not apply to regression"),
        ({"class_weights": "balanced"}, "class_weights: does not apply to regression"),
        ({"objective": "language_model"}, "language_model and a `text` dataset go together"),
    ],
)
def test_an_option_of_another_objective_is_refused(tmp_path, changes, message):
    with pytest.raises(CrosstrainError, match=message):
        Lab(tmp_path).config(STUDY, **changes)
