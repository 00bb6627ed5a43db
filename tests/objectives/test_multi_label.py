"""Multi-label training against NumPy, and its scores against scikit-learn's."""

import numpy as np
import pytest
from harness.backends import targets
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import tiny_study
from safetensors.numpy import save_file

from crosstrain.graph.graph import LABELS, OUTPUTS
from crosstrain.objectives.multi_label import MultiLabel


def scores_of(logits, labels):
    objective = MultiLabel(labels.shape[1])
    return objective.scores(objective.judge({OUTPUTS: logits}, {LABELS: labels}), labels)


def tied_example():
    steps = np.arange(120).reshape(30, 4)
    labels = (steps**2 % 11 < 4).astype(np.float32)
    return (steps * 5 % 7 - 4 + 2 * labels).astype(np.float32), labels


def test_scores_are_scikit_learns():
    # From average_precision_score, and f1_score with "micro" and "macro".
    scores = scores_of(*tied_example())
    assert (scores.map, scores.f1, scores.macro_f1) == pytest.approx(
        (0.7066286254, 0.5825242718, 0.5827362293), abs=1e-9
    )


def test_a_label_that_the_split_lacks_is_left_out_of_the_means():
    logits, labels = tied_example()
    wider = scores_of(np.pad(logits, ((0, 0), (0, 1))), np.pad(labels, ((0, 0), (0, 1))))
    plain = scores_of(logits, labels)
    assert (wider.map, wider.macro_f1) == (plain.map, plain.macro_f1)
    assert wider.per_label[-1].average_precision is None


def test_outputs_that_are_no_numbers_get_no_map():
    logits, labels = tied_example()
    assert np.isnan(scores_of(logits * np.nan, labels).map)


@pytest.mark.slow
@pytest.mark.parametrize("target", targets("multi-label"))
def test_training_is_gradient_descent_on_the_binary_cross_entropy(tmp_path, target):
    random, lab = np.random.default_rng(0), Lab(tmp_path, threads=1, device=target.device)
    x, y = random.normal(size=(32, 2)).round(2), random.integers(0, 2, (32, 3))
    np.savetxt(tmp_path / "d.csv", np.hstack([x, y]), "%g", ",", header="u,v,a,b,c", comments="")
    # The first label's logits start at exactly 0, and the second's beyond what exp can hold.
    weight, bias = np.array([[0, 0], [200, -150], [1, 2]], np.float32), np.zeros(3, np.float32)
    save_file({"dense1.weight": weight, "dense1.bias": bias}, tmp_path / "start.safetensors")
    study = tiny_study(
        layers=[{"dense": {"units": "classes"}}],
        objective="multi_label",
        optimizer={"name": "sgd", "lr": 0.5},
        shuffle=False,
        weights="start.safetensors",
    )
    columns = {"features": ["u", "v"], "label": ["a", "b", "c"]}
    study["datasets"]["toy"] = {"csv": {"train": "d.csv", "test": "d.csv"}, "columns": columns}
    configs = [lab.config(study, execution={"preset": preset}) for preset in PRESETS]
    outcomes = [lab.train(config, target.backend, evaluate=True) for config in configs]
    lab.run()

    def loss_of(logits, labels):
        return np.where(labels, np.logaddexp(0, -logits), np.logaddexp(0, logits)).mean()

    losses = []
    for rows in (slice(0, 16), slice(16, 32)) * 2:
        losses.append(loss_of(logits := x[rows] @ weight.T + bias, y[rows]))
        slope = 0.5 * ((1 + np.tanh(logits / 2)) / 2 - y[rows]) / logits.size
        weight, bias = weight - slope.T @ x[rows], bias - slope.sum(0)
    logits = x @ weight.T + bias
    f1 = 2 * ((logits > 0) & (y > 0)).sum() / ((logits > 0).sum() + y.sum())
    for outcome in outcomes:
        assert_same_training(outcome, losses, {"dense1.weight": weight, "dense1.bias": bias})
        test = outcome.evaluation.test
        assert (test.loss, test.f1) == pytest.approx((loss_of(logits, y), f1), 1e-5)


FIELDS = """
import numpy as np

def examples(dtype):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    return {"train": [{"input": each, "label": (each > 0).astype(dtype)} for each in x]}
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", targets("multi-label"))
def test_a_field_of_flags_trains_alike_in_any_type(tmp_path, target):
    (tmp_path / "data.py").write_text(FIELDS)
    lab, outcomes = Lab(tmp_path, threads=1, device=target.device), []
    study = tiny_study(layers=[{"dense": {"units": "classes"}}], objective="multi_label")
    for dtype in ("float64", "bool", "uint8", "int64"):
        study["datasets"]["toy"] = {"call": "data.py:examples", "args": {"dtype": dtype}}
        outcomes.append(lab.train(lab.config(study), target.backend, evaluate=True))
    lab.run()
    first, *others = ((each.losses, each.evaluation.test) for each in outcomes)
    assert others == [first] * 3 and len(first[1].per_label) == 3
