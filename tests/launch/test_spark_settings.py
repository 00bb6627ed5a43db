import json
import subprocess

import pytest
from harness.gpus import stand_in_gpus
from harness.group_lab import JobLab
from harness.support import tiny_study, write_npz

from crosstrain.launch import spark
from crosstrain.launch.job import WorkerJob
from crosstrain.study.schema import Framework


def command(folder, execution, master="yarn", **conf):
    write_npz(folder / "data.npz")
    distribute = {"workers": 2, "launcher": "spark", "spark": {"master": master, "conf": conf}}
    config = JobLab(folder).config(tiny_study(execution=execution, distribute=distribute))
    framework = Framework(name="paddle", backend="paddle")
    job = WorkerJob(
        stage="train", config=config, framework=framework, seed=0, data=folder, graph=folder
    )
    return spark.launcher(job).command([])


def settings(folder, execution, **conf):
    return dict(part.split("=", 1) for part in command(folder, execution, **conf) if "=" in part)


@pytest.fixture(autouse=True)
def spark_home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/spark-submit").touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))


@pytest.mark.parametrize(("master", "visible"), [("yarn", ""), ("local[2]", None)])
def test_an_executor_on_a_cluster_sees_no_gpu_until_it_is_given_one(tmp_path, master, visible):
    request = json.loads(bytes.fromhex(command(tmp_path, {}, master)[-1]))
    assert request["variables"].get("CUDA_VISIBLE_DEVICES") == visible


def test_yarn_is_asked_for_the_workers_memory_and_gpu(tmp_path):
    plain = settings(tmp_path, {})
    assert plain["spark.executor.memoryOverhead"] == "8000m"
    assert not any("gpu" in name for name in plain)

    asked = settings(tmp_path, {"device": "gpu", "resources": {"mem": "24 GB"}})
    assert asked["spark.executor.memoryOverhead"] == "24gb"
    assert (
        asked["spark.executor.resource.gpu.amount"]
        == asked["spark.task.resource.gpu.amount"]
        == "1"
    )
    variables = stand_in_gpus(tmp_path, 0)
    (tmp_path / "gpu-bin/nvidia-smi").write_text("#!/bin/sh\necho 0; echo 3\n")
    found = subprocess.check_output(
        asked["spark.executor.resource.gpu.discoveryScript"], env=variables
    )
    assert json.loads(found) == {"name": "gpu", "addresses": ["0", "3"]}

    own = settings(tmp_path, {}, **{"spark.executor.memoryOverhead": "1g"})
    assert own["spark.executor.memoryOverhead"] == "1g"
