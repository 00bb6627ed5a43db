"""docs/port-a-model.md does what it says."""

import re
import shlex

import pytest
from harness.support import REPOSITORY, crosstrain, run, without_figures
from harness.trained_run import python_of


@pytest.mark.slow
def test_the_tutorial_goes_from_pytorch_to_a_fitted_keras_model(tmp_path):
    page = (REPOSITORY / "docs" / "port-a-model.md").read_text()
    source, command, said, classes, fitting = re.findall(r"(?s)```\w+\n(.*?)```", page)
    (tmp_path / "net.py").write_text(source)
    done = crosstrain(*shlex.split(command)[1:], cwd=tmp_path)
    assert without_figures(said) in without_figures(done.stdout)
    code = (tmp_path / "ported/model.py").read_text()
    assert classes in code

    (tmp_path / "fit.py").write_text(f"{fitting}assert history.history['accuracy'][-1] > 0.9")
    run([python := python_of("tensorflow"), "fit.py"], cwd=tmp_path)
    assert "passed" in run([python, "ported/test_model.py"], cwd=tmp_path).stdout

    (tmp_path / "ported/model.py").write_text(code.replace("ops.relu", "ops.silu"))
    assert "is off by" in run([python, "ported/test_model.py"], cwd=tmp_path, succeeds=False).stdout
    again = crosstrain(*shlex.split(command)[1:], cwd=tmp_path, succeeds=False)
    assert "nothing was overwritten" in again.stdout
