"""docs/check-a-port.md does what it says."""

import re
import shlex
import subprocess

import pytest
from harness.support import REPOSITORY, TOOLS, without_figures


@pytest.mark.slow
def test_the_tutorial_goes_from_a_wrong_port_to_a_right_one(tmp_path):
    page = (REPOSITORY / "docs" / "check-a-port.md").read_text()
    files, statuses = iter(["model.py", "port.py", "port.py"]), []
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        if language == "python":
            (tmp_path / next(files)).write_text(text)
        elif language == "sh":
            name, *arguments = shlex.split(text)
            done = subprocess.run(
                [TOOLS / name, *arguments], cwd=tmp_path, capture_output=True, text=True
            )
            statuses.append(done.returncode)
        else:
            assert without_figures(done.stdout) == without_figures(text)
    assert statuses == [3, 0, 0]
