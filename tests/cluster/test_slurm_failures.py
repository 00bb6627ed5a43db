"""Each way that Slurm ends a job. The run resumes to the same bytes, or Slurm's reason is told."""

import re
import signal
from contextlib import suppress

import psutil
import pytest
from harness.clusters import models_of, running, study_command, wait_for
from harness.support import REPOSITORY, run, tiny_study, write_npz, write_study

pytestmark = pytest.mark.cluster

ONLY_TRAIN = ("--until", "train")


def write(folder, seeds=(0,), **resources):
    execution = {"threads": 1, "resources": resources}
    write_study(
        folder, tiny_study(seeds=seeds, batch_size=4, checkpoint_every=200, execution=execution)
    )
    write_npz(folder / "data.npz", train=8000)
    return folder


def attempts(slurm):
    return [job for job in slurm.jobs() if job["Comment"].startswith("rule_train")]


def freeze_training(folder, slurm, after):
    """Hold the worker still once it has a checkpoint later than `after`, and return that."""
    newest = wait_for(
        lambda: max(
            (f.name for f in folder.glob("results/**/step-*") if f.name > after), default=""
        ),
        "a checkpoint",
        seconds=600,
        pause=0.02,
    )
    for process in psutil.Process(slurm.init).children(recursive=True):
        with suppress(psutil.Error):
            if "worker" in process.cmdline():
                process.send_signal(signal.SIGSTOP)
    return newest


def test_a_wrong_partition_is_refused_once_in_slurms_words(tmp_path, slurm):
    write(tmp_path, seeds=(0, 1), slurm_partition="absent")
    said = run(slurm.study_command(tmp_path), cwd=REPOSITORY, succeeds=False).stdout
    assert said.count("Invalid partition name specified") == 1, said
    assert "trying again" not in said
    assert "Look above" not in said


def test_a_mistake_in_the_study_is_not_tried_again(tmp_path, slurm):
    write(tmp_path)
    write_study(tmp_path, tiny_study(layers=[{"conv": {"filters": 2, "kernel": 9}}, "flatten"]))
    said = run(slurm.study_command(tmp_path), cwd=REPOSITORY, succeeds=False).stdout
    assert said.count("its 9×9 window does not fit") == 1
    assert len(said.splitlines()) <= 5, said
    assert [job["JobState"] for job in slurm.jobs()] == ["COMPLETED", "FAILED"]


def test_a_job_that_outgrows_its_memory_ends_with_slurms_reason(tmp_path, slurm):
    write(tmp_path, mem_mb=150)
    command = slurm.study_command(tmp_path, "--retries=1", *ONLY_TRAIN)
    said = run(command, cwd=REPOSITORY, succeeds=False).stdout
    assert re.search(r"(?is)error: .*exceeded (job )?memory limit", said), said
    assert len(attempts(slurm)) == 2


def test_a_run_survives_its_time_limit_and_the_loss_of_its_node(tmp_path, slurm):
    straight, folder, output = (
        write(tmp_path / "straight"),
        write(tmp_path / "broken"),
        tmp_path / "log",
    )
    run(study_command(straight, "--cores", "1", *ONLY_TRAIN), cwd=REPOSITORY)
    with running(slurm.study_command(folder, *ONLY_TRAIN), output) as snakemake:
        freeze_training(folder, slurm, "")
        slurm.output("scontrol", "update", f"JobId={attempts(slurm)[0]['JobId']}", "EndTime=now+1")
        wait_for(lambda: len(attempts(slurm)) == 2, "a second attempt", seconds=300, pause=0.2)
        freeze_training(folder, slurm, max(file.name for file in folder.glob("results/**/step-*")))
        lost = attempts(slurm)[1]["NodeList"]
        slurm.cut_off(lost)
        assert snakemake.wait(600) == 0, output.read_text()

    first, second = attempts(slurm)
    assert (first["JobState"], second["JobState"], second["Restarts"]) == (
        "TIMEOUT",
        "COMPLETED",
        "1",
    )
    assert second["NodeList"] != lost
    assert re.search(
        r"trying again \(1 of 5\): Slurm's job \d+ ended as TIMEOUT", output.read_text()
    )
    assert len(re.findall(r"resuming from step [1-9]", output.read_text())) == 2
    assert models_of(folder) == models_of(straight) != {}
