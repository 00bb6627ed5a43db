"""A fault that only trained weights reach passes every check before training, but not the audit."""

import json

import pytest
from harness.support import crosstrain, read_rows, tiny_study, trained, write_npz, write_study

# A trace never takes the guard, and neither do weights near their start.
MODEL = """
import paddle

class Guarded(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = paddle.nn.Linear(64, 8), paddle.nn.Linear(8, 3)

    def forward(self, images):
        h = self.hidden(images.flatten(1))
        if paddle.in_dynamic_mode() and float(self.hidden.weight.abs().max()) > 1:
            h = h / 2
        return self.head(h)
"""


@pytest.mark.xdist_group("audit")
def test_an_unproven_run_is_in_no_verdict_and_fails_the_study(tmp_path):
    write_npz(tmp_path / "data.npz")
    (tmp_path / "model.py").write_text(MODEL)
    study = tiny_study(layers=[{"paddle": {"call": "model.py:Guarded"}}])
    study["experiments"]["far"] = {"extends": "base", "optimizer": {"name": "adam", "lr": 0.5}}
    write_study(tmp_path, study)

    def invoke():
        return crosstrain("run", "study.yaml", "--cores", "2", cwd=tmp_path, succeeds=False).stdout

    assert "far/paddle/seed0: the import and its original disagree" in invoke()
    results = tmp_path / "results/tiny"
    rows = {row["experiment"]: row for row in read_rows(results / "runs.csv")}
    assert (rows["base"]["status"], rows["far"]["status"]) == ("ok", "unproven")
    assert rows["base"]["accuracy"] and not rows["far"]["accuracy"]
    summary = json.loads((results / "summary.json").read_text())
    assert list(summary["experiments"]) == ["base"] and not summary["comparisons"]
    assert "The import is proven" not in (results / "report.html").read_text()

    again = invoke()
    assert "unproven" in again and not trained(again)
    for command in (("export", "--original"), ("predict", "data.npz")):
        run = results / "runs/far/paddle/seed0"
        said = crosstrain(
            command[0], run, command[1], cwd=tmp_path, succeeds=command[0] != "export"
        )
        assert "failed its audit" in said.stdout
