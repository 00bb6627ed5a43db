from pathlib import Path

import pytest
from harness.support import tiny_study

from crosstrain.launch.specs import WorkerRequest, assign, worker_variables
from crosstrain.stages.probe import ProbeJob
from crosstrain.study.loading import resolve_study

PRIVATE = ("TF_WORKSPACE", "TF_CLI_ARGS", "FLAGS_customer", "OMP_LICENSE", "XLA_HOME")


@pytest.mark.parametrize(
    ("framework", "own"), [("tensorflow", "TF_XLA_FLAGS"), ("paddle", "FLAGS_use_mkldnn")]
)
def test_only_variables_that_steer_a_framework_are_recorded(tmp_path, monkeypatch, framework, own):
    for name in (*PRIVATE, own, "MKL_CBWR"):
        monkeypatch.setenv(name, "mine")
    loaded = resolve_study(tiny_study([framework], execution={"device": "cpu"}), Path())
    places = {"data": tmp_path, "graph": tmp_path, "probe": tmp_path}
    job = ProbeJob(setup=loaded.setups[0], framework=loaded.study.frameworks[0], seed=0, **places)
    worker_spec, _ = assign(WorkerRequest(job=job, threads=1), 1, 0.0, tmp_path)
    recorded = {name for name, value in worker_spec.placement.settings.items() if value == "mine"}
    assert recorded == {own, "MKL_CBWR"}
    assert worker_variables(worker_spec, None).keys() >= set(PRIVATE)
