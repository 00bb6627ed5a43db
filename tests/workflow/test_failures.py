"""What a user sees when something is wrong."""

import os
import re

import pytest
from harness.support import (
    TOOLS,
    copy_repository,
    read_rows,
    run,
    snakemake,
    tiny_study,
    trained,
    write_npz,
    write_study,
)

TOO_WIDE = [{"conv": {"filters": 2, "kernel": 9}}, "flatten", {"dense": {"units": "classes"}}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimiser": {}}, 'experiments.bad.optimiser: unknown key; did you mean "optimizer"?'),
        ({"weights": "w.safetensors"}, "experiments.bad.weights: w.safetensors: no such file"),
        ({"model": "wide"}, "models.wide.layers[0]: conv1 gets the shape 8×8×1: its 9×9 window"),
        (
            {"precision": "mixed_float16", "execution": {"device": "cpu"}},
            "experiments.bad.precision: Paddle runs mixed_float16 only on a GPU",
        ),
    ],
    ids=["typo", "missing file", "shapes", "precision"],
)
def test_a_wrong_study_stops_before_any_training(tmp_path, changes, message):
    study = tiny_study()
    study["models"]["wide"] = {"layers": TOO_WIDE}
    study["experiments"]["bad"] = {"extends": "base", **changes}
    write_study(tmp_path, study)
    write_npz(tmp_path / "data.npz")
    output = snakemake(tmp_path, succeeds=False).stdout
    assert output.count(f"error: study.yaml: {message}") == 1
    assert len(output.splitlines()) <= 3, output
    assert not list(tmp_path.rglob("steps.csv"))


UNSCALED_DROPOUT_AND_A_CRASH = """
Kernels.dropout = lambda self, x, mask, rate: x * mask.astype(x.dtype)
Kernels.relu6 = lambda self, x: 1 / 0
"""


@pytest.mark.slow
def test_a_disagreement_blocks_its_experiment_unless_the_study_only_warns(tmp_path):
    tree, folder = copy_repository(tmp_path / "tree"), tmp_path / "study"
    with (tree / "src/crosstrain/backends/paddle/backend.py").open("a") as file:
        file.write(UNSCALED_DROPOUT_AND_A_CRASH)
    write_npz(folder / "data.npz")
    head = {"dense": {"units": "classes"}}
    study = tiny_study(
        ("tensorflow", "paddle"),
        layers=["flatten", {"dropout": {"rate": 0.5}}, head],
        execution={"preset": "stock", "threads": 1},
    )

    def invoke(study, succeeds, *options):
        where = ["--directory", folder, "--configfile", write_study(folder, study)]
        variables = os.environ | {"PYTHONPATH": str(tree / "src")}
        command = [TOOLS / "snakemake", "--cores", "2", *where, *options]
        return run(command, cwd=tree, env=variables, succeeds=succeeds).stdout

    crash = {"extends": "base", "model": "crashes", "frameworks": ["paddle"]}
    both = study | {
        "models": study["models"] | {"crashes": {"layers": ["relu6", "flatten", head]}},
        "experiments": study["experiments"] | {"crash": crash},
    }
    output = invoke(both, False, "--retries=1")
    assert re.findall(r"(?m)^(.*): warning: trying again", output) == ["train crash/paddle/seed0"]
    results = folder / "results/tiny"
    assert 'disagree on "base", first at the layer "dropout1"' in output
    assert not (results / "runs/base").exists()
    rows = {row["quantity"]: row for row in read_rows(results / "parity.csv")}
    assert (rows["logits"]["ok"], rows["update"]["ok"]) == ("false", "true")
    # The other experiment did start, and its failure shows the end of its log.
    assert "| ZeroDivisionError: division by zero" in output

    output = invoke(study | {"parity": {"on_failure": "warn"}}, succeeds=True)
    assert trained(output) == {"base/tensorflow/seed0", "base/paddle/seed0"}
    assert "dropout1" in (results / "report.html").read_text()

    dry = [
        TOOLS / "snakemake",
        "-n",
        "--directory",
        folder,
        "--configfile",
        write_study(folder, study),
    ]
    planned = run(dry, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree / "src")}).stdout
    assert "0 of 2 runs to train" in planned
    assert "\nparity " in planned
