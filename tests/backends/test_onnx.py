import json
import os
from pathlib import Path

from harness.support import IMPORT_PATH, run
from harness.trained_run import python_of

from crosstrain.graph.operations import RESULTS

ONLY_IN_TRAINING = {"by_mode", "dropout", "batch_norm_training", "cross_entropy"}


def test_every_operation_exports_on_floats_integers_and_booleans_and_matches_numpy(tmp_path):
    worker = Path(__file__).with_name("onnx_worker.py")
    run([python_of("onnx"), worker], cwd=tmp_path, env=os.environ | {"PYTHONPATH": IMPORT_PATH})
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert not outcome["failures"], "\n".join(outcome["failures"])
    # Only `tuned` makes the last two.
    elsewhere = {"scan", "kernel_planes", "convolve_planes", "max_of_runs"}
    assert set(outcome["checked"]) == RESULTS.keys() - ONLY_IN_TRAINING - elsewhere
