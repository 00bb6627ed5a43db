import json
import shutil

import pytest
from harness.trained_run import RUN

from crosstrain.errors import CrosstrainError
from crosstrain.inference.trained import open_model

pytestmark = pytest.mark.xdist_group("trained")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("results/tiny", f"name one run.*{RUN}$"),
        ("results/tiny/checkpoints", "name one run.*step-00000009.safetensors$"),
        ("photos", "holds no finished run"),
        ("study.yaml", "not safetensors"),
        ("nowhere", "no such file"),
    ],
)
def test_what_is_no_model_is_refused_with_a_way_out(study, path, message):
    with pytest.raises(CrosstrainError, match=message):
        open_model(study / path)


def diverge(run):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"status": "diverged", "diverged_at": 4}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (diverge, "diverged at step 4"),
        (lambda run: (run / "run.json").unlink(), "no run.json beside it"),
        (lambda run: (run / "model.safetensors").unlink(), "missing"),
        (lambda run: (run / "model.safetensors").write_bytes(b"cut short"), "cannot be read"),
    ],
)
def test_an_unusable_run_says_why(study, tmp_path, harm, message):
    harm(run := shutil.copytree(study / RUN, tmp_path / "run"))
    with pytest.raises(CrosstrainError, match=message):
        open_model(run)
