"""Everything downstream of an own loss and metric, through the whole workflow."""

import json
import shutil
from pathlib import Path

import pytest
from harness.support import crosstrain, read_rows, tiny_study, trained, write_study


@pytest.mark.slow
def test_a_sweep_is_timed_audited_and_reported_and_follows_an_edit_of_the_loss(tmp_path):
    shutil.copytree(Path(__file__).with_name("originals"), tmp_path, dirs_exist_ok=True)
    loss = "import paddle\ndef loss(y, label, scale):\n    return scale * {}\n"
    entropy = "paddle.nn.functional.cross_entropy(y, label)"
    (tmp_path / "loss.py").write_text(loss.format(entropy))
    study = tiny_study(
        layers=[{"paddle": {"call": "jobs_paddle.py:Two"}}],
        model_inputs=["numbers", "ids"],
        loss={"call": "loss.py:loss"},
        metrics={"right": {"call": "jobs_paddle.py:right", "better": "higher"}},
        execution={"threads": 1},
        sweep={"loss.args.scale": [1, 2]},
    )
    dataset = {"call": "examples.py:examples", "split": {"validation": 0.2}}
    write_study(tmp_path, study | {"datasets": {"toy": dataset}, "timing": {"budget": 2}})
    results = tmp_path / "results/tiny"

    def invoke(*options):
        return crosstrain("run", "study.yaml", "--cores", "2", *options, cwd=tmp_path).stdout

    def first_losses():
        files = sorted(results.glob("runs/*/paddle/seed0/steps.csv"))
        return [float(read_rows(file)[0]["loss"]) for file in files]

    said = invoke()
    assert len(trained(said)) == 2 and "The import is proven" in said
    once, twice = first_losses()
    assert twice == pytest.approx(2 * once)
    assert all(0 <= float(row["right"]) <= 1 for row in read_rows(results / "runs.csv"))
    assert "val_right" in read_rows(results / "curves.csv")[0]
    experiments = json.loads((results / "summary.json").read_text())["experiments"].values()
    assert all({"right", "rounds", "original"} <= each["paddle"].keys() for each in experiments)
    quantities = {row["quantity"] for row in read_rows(results / "parity.csv")}
    assert {"loss_float64", "metric_float64", "rehearsal_loss_float64"} <= quantities
    audit = next(results.glob("runs/*/paddle/seed0/audit.json")).read_text()
    assert "predict_metric_float64" in audit

    assert not trained(invoke())
    (tmp_path / "loss.py").write_text(loss.format(f"({entropy} + 1)"))
    assert len(trained(invoke("--set", "timing=false"))) == 2
    assert first_losses() == pytest.approx([once + 1, twice + 2])
