"""All four frameworks in one study, through Snakemake."""

import json
import os

import pytest
from harness.support import (
    TOOLS,
    copy_repository,
    read_rows,
    run,
    tiny_study,
    trained,
    write_npz,
    write_study,
)

from crosstrain.bundle import BACKENDS

pytestmark = pytest.mark.slow

FAULT = "\nKernels.dropout = lambda self, x, mask, rate: x * mask\n"
LAYERS = ["flatten", {"dropout": {"rate": 0.5}}, {"dense": {"units": "classes"}}]


def test_the_framework_that_stands_apart_is_named_and_all_train_once_it_is_mended(tmp_path):
    tree, folder = copy_repository(tmp_path / "tree"), tmp_path / "study"
    write_npz(folder / "data.npz")
    order = ["paddle", "jax", "torch", "tensorflow"]
    assert sorted(order) == list(BACKENDS)
    study = write_study(folder, tiny_study(order, layers=LAYERS, execution={"threads": 1}))
    command = [TOOLS / "snakemake", "--cores", "2", "--directory", folder, "--configfile", study]
    how = {"cwd": tree, "env": os.environ | {"PYTHONPATH": str(tree / "src")}}
    file, results = tree / "src/crosstrain/backends/jax/backend.py", folder / "results/tiny"
    sound = file.read_text()

    file.write_text(sound + FAULT)
    output = run(command, succeeds=False, **how).stdout
    assert "jax stands apart, since paddle, torch and tensorflow agree" in output
    assert 'first at the layer "dropout1"' in output
    assert not (results / "runs").exists()

    file.write_text(sound)
    assert trained(run(command, **how).stdout) == {f"base/{name}/seed0" for name in order}
    assert {row["ok"] for row in read_rows(results / "parity.csv")} == {"true"}
    losses = [float(row["test_loss"]) for row in read_rows(results / "runs.csv")]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
    summary = json.loads((results / "summary.json").read_text())
    assert summary["experiments"]["base"].keys() == set(order)
