"""Each framework's losses import, and it is known how each one may be divided."""

import json
from pathlib import Path

import pytest
from harness.backends import Target, run_script

from crosstrain.models.model import KINDS

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torch", "keras", "paddle"])
def test_each_loss_matches_its_framework_at_other_sizes(kind, tmp_path):
    arguments = kind, HERE / f"originals/losses_{kind}.py", tmp_path / "found.json"
    run_script(Target(KINDS[kind].backend), HERE / "losses_worker.py", *arguments, cwd=tmp_path)
    found = json.loads(arguments[-1].read_text())
    assert len(found) > 20
    forms = {name: next((e for e in ("mixes", "reduces") if e in name), "adds") for name in found}
    assert found == {name: {"form": form} for name, form in forms.items()}
