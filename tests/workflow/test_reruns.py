"""Never stale and never wasteful, through Snakemake itself."""

import os
import shutil

import pytest
from harness.support import (
    crosstrain,
    read_rows,
    snakemake,
    tiny_study,
    trained,
    write_npz,
    write_study,
)


@pytest.mark.slow
def test_each_invocation_does_exactly_what_is_missing(tmp_path):
    folder = tmp_path / "first place"
    study = tiny_study(execution={"threads": 1})
    study["experiments"]["wild"] = {"extends": "base", "optimizer": {"name": "sgd", "lr": 1e30}}
    write_study(folder, study)
    write_npz(folder / "data.npz")
    output = snakemake(folder).stdout
    rows = read_rows(folder / "results/tiny/runs.csv")
    assert [(row["experiment"], row["status"]) for row in rows] == [
        ("base", "ok"),
        ("wild", "diverged"),
    ]
    assert "wild/paddle/seed0: warning: diverged at step " in output
    assert output.rstrip().endswith("results/tiny/report.html")
    assert "Select jobs" not in output
    assert float(rows[0]["accuracy"]) > 0.5

    # Moved, touched, commented, and with none of Snakemake's or the pipeline's own notes.
    folder = folder.rename(tmp_path / "second place")
    shutil.rmtree(folder / ".snakemake")
    shutil.rmtree(folder / ".crosstrain")
    with (folder / "study.yaml").open("a") as file:
        file.write("# A comment.\n")
    for path in folder.rglob("*"):
        os.utime(path)
    output = snakemake(folder).stdout
    assert "Nothing to be done" in output
    assert output.rstrip().endswith("results/tiny/report.html")

    results = folder / "results/tiny"
    model = results / "runs/base/paddle/seed0/model.safetensors"
    weights = model.read_bytes()
    model.unlink()
    del study["experiments"]["wild"]
    write_study(folder, study | {"seeds": [0, 1]})
    assert trained(snakemake(folder).stdout) == {"base/paddle/seed1"}
    assert model.read_bytes() == weights
    rows = read_rows(results / "runs.csv")
    assert [(row["experiment"], row["seed"]) for row in rows] == [("base", "0"), ("base", "1")]

    run = ("run", "study.yaml", "--set", "seeds=[0]")
    assert "1 of 1 runs to train" in crosstrain(*run, "--fresh", "--dry-run", cwd=folder).stdout
    assert "0 of 1 runs to train" in crosstrain(*run, "--dry-run", cwd=folder).stdout
    run += ("--verbose",)
    assert "epoch 1/2" in crosstrain(*run, "--fresh", cwd=folder).stdout
    assert model.read_bytes() == weights

    output = crosstrain(*run, "--set", "epochs=3", "--until", "train", cwd=folder).stdout
    assert "epoch 3/3" in output
    assert "epoch 2/3" not in output

    checkpoints = results / "checkpoints/base/paddle/seed0"
    variables = os.environ | {"CROSSTRAIN_CACHE": str(tmp_path / "cache")}
    assert "3 old checkpoints" in crosstrain("clean", cwd=folder, env=variables).stdout
    assert len(list(checkpoints.glob("*/*"))) == 3
    crosstrain("clean", "--checkpoints", cwd=folder, env=variables)
    assert [file.name for file in checkpoints.glob("*/*")] == ["step-00000012.safetensors"]
