"""One run on two real Slurm nodes, which have their own host names and addresses."""

import json

import numpy as np
import pytest
from harness.support import REPOSITORY, crosstrain, run, tiny_study, write_npz, write_study
from safetensors.numpy import load_file

from crosstrain.bundle import BACKENDS

pytestmark = pytest.mark.cluster

ON_TWO_NODES = {"workers": 2, "launcher": "slurm"}


def run_on(slurm, folder, study, *options, **how):
    write_study(folder, study)
    write_npz(folder / "data.npz")
    run(slurm.study_command(folder, "--retries", "0", *options), cwd=REPOSITORY, **how)
    return folder / "results" / "tiny"


def job_of(slurm, experiment, framework):
    name = f"rule_train_wildcards_{experiment}_{framework}_"
    (job,) = (job for job in slurm.jobs() if job["Comment"].startswith(name))
    return job


def assert_used_both_nodes(slurm, results, experiment, framework):
    assert job_of(slurm, experiment, framework)["NodeList"] == "node[1-2]"
    (log,) = results.glob(f"logs/{experiment}/{framework}/seed0/train-*.log")
    assert "on node1" in log.read_text()
    assert "on node2" in log.read_text()


def test_two_nodes_learn_what_one_worker_does(tmp_path, slurm):
    frameworks = BACKENDS
    study = tiny_study(frameworks, execution={"threads": 1})
    study["experiments"]["spread"] = {"extends": "base", "distribute": ON_TWO_NODES}
    results = run_on(slurm, tmp_path, study)
    for framework in frameworks:
        assert_used_both_nodes(slurm, results, "spread", framework)
        alone, spread = (
            load_file(results / "runs" / name / framework / "seed0" / "model.safetensors")
            for name in ("base", "spread")
        )
        assert spread.keys() == alone.keys()
        for name in alone:
            np.testing.assert_allclose(spread[name], alone[name], rtol=0, atol=5e-5, err_msg=name)


def test_parameter_servers_share_two_nodes(tmp_path, slurm):
    distribute = ON_TWO_NODES | {"strategy": "parameter_server", "servers": 2}
    study = tiny_study(["tensorflow"], execution={"threads": 1}, distribute=distribute)
    results = run_on(slurm, tmp_path, study)
    assert_used_both_nodes(slurm, results, "base", "tensorflow")
    assert job_of(slurm, "base", "tensorflow")["NumTasks"] == "6"


def test_each_node_is_granted_a_gpu_and_runs_its_worker_in_a_container(tmp_path, slurm, containers):
    crosstrain("images", "--sif", "workflow", "paddle", cwd=tmp_path, env=containers, timeout=3000)
    # With a lock of its own, a job that is given a GPU still runs in an image that works here.
    own = {"name": "paddle", "backend": "paddle", "lock": str(REPOSITORY / "envs" / "paddle.txt")}
    execution = {"threads": 1, "resources": {"gpu": 1}}
    study = tiny_study([own], execution=execution, distribute=ON_TWO_NODES)
    results = run_on(slurm, tmp_path / "a study", study, "--sdm", "apptainer", env=containers)
    assert_used_both_nodes(slurm, results, "base", "paddle")
    assert job_of(slurm, "base", "paddle")["TresPerNode"] == "gres:gpu:1"
    record = json.loads((results / "runs/base/paddle/seed0/run.json").read_text())
    assert record["machine"]["image"].startswith("sha256:")
