import json
import re

import pytest
from harness.clusters import FEW_ROUNDS, models_of, running, speed_bases, wait_for
from harness.support import REPOSITORY, TOOLS, crosstrain, run, tiny_study, write_npz, write_study

pytestmark = pytest.mark.cluster


def test_the_default_study_survives_a_cancelled_job(tmp_path, slurm, plain_models):
    results, output = tmp_path / "results" / "quickstart", tmp_path / "snakemake.log"

    def halfway():
        """The slowest runs, so that one is still training when scancel reaches it."""
        assert snakemake.poll() is None, output.read_text()[-6000:]
        logs = results.glob("logs/stock/paddle/seed*/train.log")
        return next((log for log in logs if "epoch 1/" in log.read_text()), None)

    with running(slurm.study_command(tmp_path, *FEW_ROUNDS), output) as snakemake:
        log = wait_for(halfway, "a first epoch", seconds=2400, pause=0.05)
        name = f"rule_train_wildcards_stock_paddle_{log.parent.name.removeprefix('seed')}"
        (job,) = (job for job in slurm.jobs() if job["Comment"].startswith(name))
        slurm.output("scancel", job["JobId"])
        assert snakemake.wait(3000) == 0, output.read_text()[-6000:]

    jobs = slurm.jobs()
    attempts = [job["JobState"] for job in jobs if job["Comment"].startswith(name)]
    assert attempts == ["CANCELLED", "COMPLETED"]
    assert int(re.search(r"resuming .*?step (\d+)", log.read_text())[1]) > 0
    # Snakemake starts a new log for each attempt.
    assert "epoch 1/" not in log.read_text()
    assert models_of(tmp_path) == plain_models
    assert {job["NodeList"] for job in jobs} == {"node1", "node2"}
    assert sum(job["Comment"].startswith("rule_timing") for job in jobs) == 1
    assert speed_bases(tmp_path) == {"rounds"}


def test_each_experiment_gets_its_own_resources_in_containers(tmp_path, slurm, containers):
    crosstrain("images", "--sif", "workflow", "paddle", cwd=tmp_path, env=containers, timeout=3000)
    # With a lock of its own, a job that is given a GPU still runs in an image that works here.
    own = {"name": "paddle", "backend": "paddle", "lock": str(REPOSITORY / "envs" / "paddle.txt")}
    study = tiny_study([own], execution={"threads": 1})
    asked = {"gpu_model": "h100", "mem": "3GB", "runtime": "2h", "slurm_partition": "second"}
    study["experiments"]["big"] = {"extends": "base", "execution": {"resources": asked}}
    folder = tmp_path / "a study"
    write_study(folder, study)
    write_npz(folder / "data.npz")
    site = ["--set-resources", "train:runtime=45"]
    command = slurm.study_command(folder, "--sdm", "apptainer", "--retries", "0", *site)
    run(command, cwd=REPOSITORY, env=containers)

    def granted(name):
        (job,) = (job for job in slurm.jobs() if job["Comment"].startswith(name))
        return job["Partition"], job["MinMemoryNode"], job["TimeLimit"], job.get("TresPerJob")

    assert granted("rule_train_wildcards_big") == ("second", "3000M", "02:00:00", "gres:gpu:h100:1")
    assert granted("rule_train_wildcards_base") == ("main", "8000M", "00:45:00", None)
    assert granted("rule_report") == ("main", "4000M", "00:30:00", None)
    record = json.loads((folder / "results/tiny/runs/big/paddle/seed0/run.json").read_text())
    assert record["machine"]["image"].startswith("sha256:")


def test_the_options_of_crosstrain_run_reach_the_nodes(tmp_path, slurm):
    folder = tmp_path / "my work"
    write_study(folder, tiny_study())
    write_npz(folder / "data.npz")
    command = [TOOLS / "crosstrain", "run", folder / "study.yaml", "--directory", folder]
    command += ["--set", "name=1.10", "--profile", "slurm", "--slurm-status-command=squeue"]
    command += ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
    run(slurm.on_head(*command, "--retries=0"), cwd=tmp_path)
    assert (folder / "results/1.10/report.html").exists()


def test_an_import_is_proven_trained_and_timed_in_pytorchs_and_jaxs_containers(
    tmp_path, slurm, containers
):
    (tmp_path / "model.py").write_text(
        "from paddle import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3))\n"
    )
    layers = [{"paddle": {"call": "model.py:make"}}]
    study = tiny_study(["torch", "jax"], layers=layers, execution={"threads": 1})
    write_study(tmp_path, study | {"timing": {"budget": 0.1}})
    write_npz(tmp_path / "data.npz")
    crosstrain("fetch", "study.yaml", "--containers", cwd=tmp_path, env=containers, timeout=3000)
    command = slurm.study_command(tmp_path, "--sdm", "apptainer", "--retries", "0")
    said = run(command, cwd=REPOSITORY, env=containers).stdout
    assert "it matches its original" in said
    assert "parity with torch holds" in said
    assert speed_bases(tmp_path) == {"rounds"}
    records = [json.loads(each.read_text()) for each in tmp_path.glob("results/**/run.json")]
    assert len({record["machine"]["image"] for record in records}) == 2
