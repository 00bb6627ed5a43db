"""One run on two real Slurm nodes, which have their own host names and addresses."""

import json
import sys

import numpy as np
import psutil
import pytest
from harness.clusters import running, wait_for
from harness.gpus import stand_in_gpus
from harness.group_lab import JobLab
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
    (log,) = results.glob(f"logs/{experiment}/{framework}/seed0/train.log")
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


def test_an_agent_that_is_killed_on_its_node_is_named(tmp_path, slurm):
    lab, log = JobLab(tmp_path), tmp_path / "log"
    write_npz(tmp_path / "data.npz")
    study = tiny_study(epochs=100_000, distribute=ON_TWO_NODES, execution={"threads": 1})
    outcome = lab.train(lab.config(study), "paddle")
    with running(
        slurm.on_head("salloc", "-N2", "-n2", "--mem=8G", *lab.command(), cwd=tmp_path), log
    ) as job:
        wait_for(
            lambda: job.poll() is not None or list(outcome.checkpoints.glob("step-*")), "a run"
        )
        assert job.poll() is None, log.read_text()
        on_nodes = psutil.Process(slurm.init).children(recursive=True)
        next(each for each in on_nodes if each.cmdline()[-2:] == ["--agent", "--rank=1"]).kill()
        assert job.wait(120) == 1
    assert "error: worker 1 was lost with its agent (srun: Killed)" in log.read_text()


@pytest.mark.parametrize(("asked", "count"), [([], "0"), (["--gpus=1"], "1")])
def test_a_job_takes_only_the_gpus_that_slurm_gave_it(tmp_path, slurm, asked, count):
    script = "from crosstrain.machine.gpus import visible_gpus; print(len(visible_gpus()))"
    command = slurm.on_head("srun", "--quiet", *asked, sys.executable, "-c", script)
    assert run(command, cwd=REPOSITORY, env=stand_in_gpus(tmp_path, 2)).stdout.strip() == count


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
