"""Each of PyTorch's operations is proven on its own sample inputs, or listed in the manual."""

import json
import re
from pathlib import Path

import pytest
from harness.backends import Target, run_script
from harness.support import REPOSITORY

SAMPLES_EACH = 3
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("opinfo")]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    file, worker = (
        tmp_path_factory.mktemp("opinfo") / "found.json",
        Path(__file__).with_name("opinfo_worker.py"),
    )
    run_script(Target("torch"), worker, file, SAMPLES_EACH, cwd=file.parent, threads=1)
    return json.loads(file.read_text())


def listed_under(heading):
    page = (REPOSITORY / "docs/torch-gaps.md").read_text()
    return set(
        re.findall(r"`([\w.]+)`", page.partition(f"## {heading}\n")[2].partition("\n## ")[0])
    )


def test_nothing_crashes(faults):
    assert len(faults) > 500
    assert not {name: own for name, own in faults.items() if "crash" in str(own)}


def test_the_gaps_are_those_that_the_manual_lists(faults):
    named = {name.replace("nn.functional.", "F."): own for name, own in faults.items()}
    assert {name for name, own in named.items() if all(own)} == listed_under("Refused")
    partly = {name for name, own in named.items() if any(own) and not all(own)}
    assert partly == listed_under("Refused with some arguments")
