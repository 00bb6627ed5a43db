"""Named fields, from a prepared split to a graph of two inputs and two outputs, against NumPy."""

from pathlib import Path

import numpy as np
import pytest
from harness.backends import run_script, targets

RANDOM = np.random.default_rng(0)
SHAPES = {"body": (5, 4), "shops": (3, 5), "first": (2, 5), "second": (1, 5)}
WEIGHTS = {f"{layer}.weight": RANDOM.normal(0, 0.5, shape) for layer, shape in SHAPES.items()}
RATE, BATCH_SIZE = 0.05, 16


def random_split(count):
    return {
        "images": RANDOM.normal(size=(count, 4)).astype(np.float32),
        "labels": RANDOM.normal(size=(count, 2)).astype(np.float32),
        "shop": RANDOM.integers(3, size=count, dtype=np.int32),
        "sales": RANDOM.normal(size=(count, 1)),
    }


# Each ends in a batch of one, which has fewer examples than there are threads.
SPLITS = {"train": random_split(33), "test": random_split(13)}


@pytest.fixture(scope="module", params=targets("fields"))
def folder(request, tmp_path_factory):
    target, folder = request.param, tmp_path_factory.mktemp("fields")
    np.savez(folder / "weights.npz", **WEIGHTS)
    for split, fields in SPLITS.items():
        for name, values in fields.items():
            np.save(folder / f"{split}-{name}.npy", values)
    run_script(target, Path(__file__).with_name("fields_worker.py"), *target, cwd=folder)
    return folder


def expected(uses_both):
    body, shops, first, second = (value.copy() for value in WEIGHTS.values())

    def forward(fields):
        hidden = fields["images"] @ body.T + shops[fields["shop"]]
        off_first = hidden @ first.T - fields["labels"]
        off_second = (hidden @ second.T - fields["sales"]) * uses_both
        losses = (off_first**2).sum(1) + (off_second**2).sum(1)
        metric = np.abs(off_second if uses_both else off_first).sum(1)
        return hidden, off_first, off_second, losses, metric

    steps = []
    for start in range(0, 33, BATCH_SIZE):
        batch = {name: x[start : start + BATCH_SIZE] for name, x in SPLITS["train"].items()}
        hidden, off_first, off_second, losses, metric = forward(batch)
        steps.append((losses.mean(), metric.sum()))
        rate = 2 * RATE / len(hidden)
        into_hidden = off_first @ first + off_second @ second
        first -= rate * off_first.T @ hidden
        second -= rate * off_second.T @ hidden
        body -= rate * into_hidden.T @ batch["images"]
        np.subtract.at(shops, batch["shop"], rate * into_hidden)
    hidden, _, _, losses, metric = forward(SPLITS["test"])
    return dict(zip(WEIGHTS, (body, shops, first, second), strict=True)) | {
        "steps": np.array(steps),
        "judged": np.column_stack([losses, metric]),
        "outputs": hidden @ first.T,
        "demand": hidden @ second.T,
    }


def assert_matches(file, wanted):
    with np.load(file) as found:
        assert sorted(found) == sorted(wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(found[name], value, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize("case", ["stock", "tuned", "micro-batches"])
def test_extra_fields_reach_the_graph_and_the_loss_of_both_outputs(folder, case):
    assert_matches(folder / f"{case}.npz", expected(uses_both=True))


def test_a_head_that_the_loss_ignores_keeps_its_weights(folder):
    assert_matches(folder / "one output.npz", expected(uses_both=False))
