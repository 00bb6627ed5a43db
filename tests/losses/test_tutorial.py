"""docs/bring-your-script.md does what it says."""

import os
import re

import numpy as np
import pytest
from harness.support import REPOSITORY, TOOLS, read_rows, run
from harness.trained_run import python_of


@pytest.mark.slow
def test_the_study_has_the_scripts_losses(tmp_path):
    page = (REPOSITORY / "docs" / "bring-your-script.md").read_text()
    files = iter(["train.py", "data.py", "study.yaml"])
    path = os.pathsep.join(map(str, (python_of("torch").parent, TOOLS, os.environ["PATH"])))
    runs = tmp_path / "results/waves/runs/script"
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        if language in ("python", "yaml"):
            (tmp_path / next(files)).write_text(text)
        elif language == "sh":
            printed = run(["bash", "-ec", text], cwd=tmp_path, env=os.environ | {"PATH": path})
        else:
            shown = np.loadtxt(printed.stdout.splitlines())
            np.testing.assert_allclose(shown, np.loadtxt(text.splitlines()), 1e-5)
            losses = [float(row["loss"]) for row in read_rows(runs / "torch/seed0/steps.csv")]
            np.testing.assert_allclose(losses[:20], np.loadtxt(tmp_path / "script.txt")[:20], 1e-5)
            assert losses[-1] < losses[0] / 5
    rows = read_rows(tmp_path / "results/waves/runs.csv")
    assert len(rows) == 4 and all(float(row["close"]) > 0.5 for row in rows)
