"""A study with the user's own dataset, loss and `packages`, on every way of running it."""

import json
from pathlib import Path

import pytest
from harness.clusters import PROFILES, models_of, speed_bases, study_command
from harness.own_study import write_own_study, write_scans
from harness.support import REPOSITORY, crosstrain, run, trained

from crosstrain.files import sha256_of

pytestmark = pytest.mark.cluster
RUN = {"base/paddle/seed0"}


def test_under_apptainer_it_reads_outside_data_and_follows_it(tmp_path, containers, outside_tmp):
    write_scans(root := outside_tmp / "my scans")
    write_own_study(folder := tmp_path / "a study", root, timing={"budget": 0.1})
    command = study_command(folder, "--profile", PROFILES / "apptainer", "--cores", "2")

    def study():
        return run(command, cwd=REPOSITORY, env=containers, timeout=3000).stdout

    assert trained(study()) == RUN
    assert speed_bases(folder) == {"rounds"}
    used = {file.name.partition("-")[0] for file in folder.glob(".crosstrain/images/*.sif")}
    assert used == {"workflow", "job", "paddle"}
    record = json.loads((folder / "results/tiny/runs/base/paddle/seed0/run.json").read_text())
    # Training has no use for the packages.
    plain = crosstrain("images", "--sif", "paddle", cwd=folder, env=containers).stdout.split()[-1]
    assert record["machine"]["image"] == f"sha256:{sha256_of(Path(plain))}"
    assert "Nothing to be done" in study()
    assert "Nothing to be done" in run(study_command(folder, "-c1"), cwd=REPOSITORY).stdout
    before = models_of(folder)
    write_scans(root, seed=1)
    assert trained(study()) == RUN
    assert models_of(folder) != before


@pytest.mark.parametrize("in_containers", [False, True])
def test_after_a_fetch_it_runs_on_nodes_with_no_network(tmp_path, slurm, containers, in_containers):
    write_scans(tmp_path / "scans")
    write_own_study(tmp_path)
    fetching = ["--containers"] if in_containers else []
    crosstrain("fetch", "study.yaml", *fetching, cwd=tmp_path, env=containers, timeout=3000)
    options = ["--sdm", "apptainer"] if in_containers else []
    command = slurm.study_command(tmp_path, *options, "--retries", "0")
    variables = containers | {"UV_CACHE_DIR": str(tmp_path / "empty")}
    assert "it matches its original" in run(command, cwd=REPOSITORY, env=variables).stdout
    assert len(models_of(tmp_path)) == 1
    jobs = slurm.jobs()
    assert {job["JobState"] for job in jobs} == {"COMPLETED"}
    assert sum(job["Comment"].startswith("rule_prepare") for job in jobs) == 1
    assert "Nothing to be done" in run(command, cwd=REPOSITORY, env=variables).stdout
