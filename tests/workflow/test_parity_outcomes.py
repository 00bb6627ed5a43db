"""Awkward data and weights, through the command line, and what parity then says."""

import json

import numpy as np
import pytest
from harness.support import crosstrain, read_rows, write_study
from safetensors.numpy import save_file

pytestmark = pytest.mark.xdist_group("parity-outcomes")

HIDDEN, HEAD = {"dense": {"units": 16}}, {"dense": {"units": "classes"}}
STUDY = {
    "name": "s",
    "frameworks": ["tensorflow", "paddle"],
    "seeds": [0],
    "timing": False,
    "datasets": {"odd": {"npz": "odd.npz"}, "large": {"npz": "large.npz"}},
    "models": {
        "inner": {"layers": [HIDDEN, "batch_norm", "relu", HEAD]},
        "outer": {"layers": ["batch_norm", HIDDEN, "relu", HEAD]},
        "linear": {"layers": [HEAD]},
    },
    "experiments": {
        "single": {
            "dataset": "odd",
            "model": "inner",
            "optimizer": {"name": "sgd", "lr": 0.1},
            "batch_size": 32,
            "epochs": 2,
            "execution": {"preset": "stock", "threads": 1},
        },
        "large": {"extends": "single", "dataset": "large", "model": "outer", "batch_size": 30},
        "nan": {"extends": "single", "model": "linear", "weights": "nan.safetensors"},
    },
}


def write_features(path, features):
    labels = (features[:, 0] > 0).astype(int)
    x_train, x_test, y_train, y_test = features[32:], features[:32], labels[32:], labels[:32]
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("outcomes"), np.random.default_rng(0)
    write_features(folder / "odd.npz", 10 * rng.standard_normal((32 + 129, 6)))
    large = rng.standard_normal((32 + 128, 6))
    large[:, 5] = 1013.2
    write_features(folder / "large.npz", large)
    weights = {"dense1.weight": np.ones((2, 6), "float32"), "dense1.bias": np.zeros(2, "float32")}
    weights["dense1.weight"][0, 0] = np.nan
    save_file(weights, folder / "nan.safetensors")
    output = crosstrain("run", write_study(folder, STUDY), "--cores", "2", cwd=folder).stdout
    return folder / "results/s", output


def oks(results, experiment):
    return {r["ok"] for r in read_rows(results / "parity.csv") if r["experiment"] == experiment}


def steps(results, experiment, framework):
    return read_rows(results / "runs" / experiment / framework / "seed0/steps.csv")


def test_a_last_batch_of_one_gives_the_same_losses_in_both_frameworks(finished):
    results, _ = finished
    theirs, ours = (steps(results, "single", framework) for framework in STUDY["frameworks"])
    assert [row["samples"] for row in ours] == ["32", "32", "32", "32", "1"] * 2
    expected = [float(row["loss"]) for row in theirs]
    assert [float(row["loss"]) for row in ours] == pytest.approx(expected, abs=1e-3)
    assert oks(results, "single") == {"true"}


def test_a_large_column_trains_with_a_note_on_precision(finished):
    results, output = finished
    assert "large/paddle: warning: this model loses precision in float32" in output
    assert "loses precision in float32" in (results / "report.html").read_text()
    assert oks(results, "large") == {"true"}
    assert len(steps(results, "large", "paddle")) == 10


def test_weights_with_a_nan_are_inconclusive_and_still_train(finished):
    results, output = finished
    assert "nan/paddle: warning: parity with tensorflow is inconclusive" in output
    assert oks(results, "nan") == {""}
    assert steps(results, "nan", "paddle")
    summary = json.loads((results / "summary.json").read_text())
    assert any("Parity is inconclusive in nan" in each for each in summary["warnings"])
    page = (results / "report.html").read_text()
    assert "Parity is inconclusive in nan" in page
    assert "Parity holds" not in page
