"""What Snakemake asks for each job, read from dry runs. The GPUs are a stand-in nvidia-smi's."""

import os
import re

import pytest
from harness.gpus import stand_in_gpus
from harness.support import REPOSITORY, snakemake, tiny_study, write_npz, write_study

SLURM = REPOSITORY / "profiles" / "slurm"


def write(folder, **experiments):
    study = tiny_study()
    for name, execution in experiments.items():
        study["experiments"][name] = {"extends": "base", "execution": execution}
    write_study(folder, study)
    write_npz(folder / "data.npz")


def planned(folder, *options, gpus=0):
    env = stand_in_gpus(folder, gpus) | {"CROSSTRAIN_CACHE": str(folder / "cache")}
    said = snakemake(folder, "--dry-run", "--quiet", "host", *options, env=env).stdout
    jobs = {}
    for rule, text in re.findall(r"(?m)^(?:local)?rule (\w+):\n((?:    .*\n)+)", said):
        experiment = re.search(r"experiment=(\w+)", text)
        resources = re.search(r"resources: (.*)", text)[1]
        name = f"{rule} {experiment[1]}" if experiment else rule
        jobs[name] = dict(item.split("=", 1) for item in resources.split(", "))
    environments = (file.read_text() for file in folder.glob(".crosstrain/jobs/environment-*"))
    return jobs, {re.search(r'"name": "(.*)"', text)[1] for text in environments}


def test_auto_takes_a_gpu_and_its_environment_where_there_is_one(tmp_path):
    write(tmp_path, oncpu={"device": "cpu"})
    jobs, environments = planned(tmp_path, gpus=2)
    assert {name for name, job in jobs.items() if "gpu" in job} == {"train base", "evaluate base"}
    assert jobs["train base"]["gpu"] == "1"
    assert environments == {"paddle", "paddle-gpu"}


def test_an_experiments_resources_beat_the_sites_and_leave_the_others_alone(tmp_path):
    asked = {"slurm_partition": "big", "mem": "3GB", "runtime": "2h", "gpu_model": "h100"}
    write(tmp_path, big={"resources": asked}, oncpu={"device": "cpu"})
    site = ["--default-resources", "slurm_partition=main", "gpu=1", "gpu_model=a100"]
    site += ["--set-resources", "train:runtime=45", "train:mem_mb=attempt*500"]
    jobs, _ = planned(tmp_path, "--profile", REPOSITORY / "profiles" / "slurm", *site)

    def of(name):
        return tuple(map(jobs[name].get, ("slurm_partition", "mem_mb", "runtime", "gpu_model")))

    assert of("train big") == ("big", "3000", "120", "h100")
    assert of("train base") == ("main", "500", "45", "a100")
    assert of("train oncpu") == ("main", "500", "45", None)
    assert of("report") == ("main", "4000", "30", None)
    assert "gpu" not in jobs["report"] | jobs["train oncpu"]


def test_the_gpus_of_local_workers_are_asked_of_one_node(tmp_path):
    write_study(tmp_path, tiny_study(execution={"device": "gpu"}, distribute={"workers": 4}))
    write_npz(tmp_path / "data.npz")
    train = planned(tmp_path, "--profile", SLURM)[0]["train base"]
    assert (train["gpu"], train["nodes"]) == ("4", "1")


def test_timing_goes_where_a_site_sends_training_unless_it_is_told_otherwise(tmp_path):
    study = tiny_study(["tensorflow", "paddle"]) | {"timing": True}
    write_study(tmp_path, study)
    write_npz(tmp_path / "data.npz")
    site = ["--default-resources", "slurm_partition=cpu", "gpu=1", "--set-resources"]
    site += ["train:slurm_partition=gpu", "train:mem_mb=900", "timing:mem_mb=5000"]
    timing = planned(tmp_path, "--profile", SLURM, *site)[0]["timing"]
    assert [timing[key] for key in ("slurm_partition", "mem_mb", "gpu")] == ["gpu", "5000", "1"]


def test_a_slurm_launcher_asks_for_the_same_on_every_node(tmp_path):
    def spread(resources, **distribute):
        execution = {"resources": resources}
        distribute["launcher"] = "slurm"
        return {"extends": "base", "execution": execution, "distribute": distribute}

    study = tiny_study(["tensorflow"])
    study["experiments"] |= {
        "apart": spread({}, workers=3),
        "packed": spread({"nodes": 2, "gpu": 1}, workers=8),
        "servers": spread({"gpu_model": "h100"}, workers=2, strategy="parameter_server", servers=2),
        "alone": spread({"nodes": 2}, workers=1),
    }
    write_study(tmp_path, study)
    write_npz(tmp_path / "data.npz")
    site = ["--default-resources", "gpu_model=a100"]
    jobs, _ = planned(tmp_path, "--profile", REPOSITORY / "profiles" / "slurm", *site)

    def of(name):
        asked = ("mpi", "nodes", "tasks", "tasks_per_node", "gres", "gpu", "mem_mb")
        return tuple(map(jobs[name].get, asked))

    assert of("train apart") == of("evaluate apart") == ("srun", "3", "3", None, None, None, "8000")
    assert of("train packed") == ("srun", "2", None, "4", "gpu:a100:4", None, "32000")
    assert of("train servers") == ("srun", "2", None, "3", "gpu:h100:1", None, "24000")
    assert of("train alone") == of("train base") == (None, "1", None, None, None, None, "8000")


def test_parameter_servers_take_no_gpu(tmp_path):
    distribute = {"workers": 2, "strategy": "parameter_server", "servers": 2}
    write_study(tmp_path, tiny_study(["tensorflow"], distribute=distribute))
    write_npz(tmp_path / "data.npz")
    assert planned(tmp_path, gpus=4)[0]["train base"]["gpu"] == "2"


def test_parameter_servers_with_auto_workers_get_the_sites_gpu(tmp_path):
    distribute = {"workers": "auto", "strategy": "parameter_server", "servers": 1}
    write_study(tmp_path, tiny_study(["tensorflow"], distribute=distribute))
    write_npz(tmp_path / "data.npz")
    site = ["--profile", "profiles/slurm", "--default-resources", "gpu=1"]
    assert planned(tmp_path, *site)[0]["train base"]["gpu"] == "1"


def test_a_slurm_launcher_outside_slurm_is_refused_before_any_job(tmp_path):
    write_study(tmp_path, tiny_study(distribute={"workers": 2, "launcher": "slurm"}))
    write_npz(tmp_path / "data.npz")
    env = {name: value for name, value in os.environ.items() if name != "SLURM_JOB_ID"}
    said = snakemake(tmp_path, succeeds=False, env=env).stdout
    assert "base.distribute.launcher: slurm, but this is no Slurm job" in said
    assert not (tmp_path / "results").exists()


def test_a_study_can_be_previewed_for_kubernetes_without_a_cluster(tmp_path):
    write(tmp_path, big={"device": "gpu"})
    jobs, environments = planned(tmp_path, "--profile", "profiles/kubernetes")
    assert (jobs["train big"]["gpu"], jobs["train big"]["gpu_manufacturer"]) == ("1", "nvidia")
    assert "gpu" not in jobs["train base"]
    assert environments == set()


@pytest.mark.parametrize(
    ("execution", "options", "says"),
    [
        ({"device": "gpu"}, [], "odd.execution.device: gpu, but this machine has none to use"),
        ({"resources": {"mem": "lots"}}, [], "odd.execution.resources: Resource 'mem'"),
        ({}, ["--profile", REPOSITORY / "profiles" / "kubernetes"], "on no shared volume"),
    ],
)
def test_what_cannot_run_is_refused_before_any_job(tmp_path, execution, options, says):
    write(tmp_path, odd=execution)
    said = snakemake(tmp_path, *options, succeeds=False, env=stand_in_gpus(tmp_path, 0)).stdout
    assert says in said
    assert "Traceback" not in said
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (
            {"capability": "12.0"},
            "compute capability 12.0, and the paddle lock has no kernels past",
        ),
        ({"capability": "3.7"}, "compute capability 3.7, and the paddle lock needs 6.0 or later"),
        ({"driver": "470.82"}, "driver is 470.82, and the paddle lock needs 525 or later"),
    ],
)
def test_a_card_that_the_lock_cannot_use_is_refused_before_any_download(tmp_path, card, cause):
    write(tmp_path)
    env = stand_in_gpus(tmp_path, 1, **card) | {"CROSSTRAIN_CACHE": str(tmp_path / "cache")}
    assert cause in snakemake(tmp_path, env=env, succeeds=False).stdout
    assert not list(tmp_path.glob("cache/envs/*/"))


@pytest.mark.parametrize(
    ("site", "resources", "threads"),
    [
        (["--cores", "7"], {}, 7),
        (["--profile", SLURM], {}, 4),
        (["--profile", SLURM], {"cpus_per_task": 9}, 9),
    ],
)
def test_all_threads_are_every_core_that_the_job_is_given(tmp_path, site, resources, threads):
    write_study(tmp_path, tiny_study(execution={"threads": "all", "resources": resources}))
    write_npz(tmp_path / "data.npz")
    said = snakemake(tmp_path, "--dry-run", "--quiet", "host", "--cores", "64", *site).stdout
    assert re.search(rf"rule train:\n(    .*\n)*?    threads: {threads}\n", said)
