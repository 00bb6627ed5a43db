import subprocess
import sys

import pytest
from harness.gpus import stand_in_gpus

from crosstrain.errors import CrosstrainError
from crosstrain.machine.gpus import GRANT_VARIABLES, claim_gpus, survey_gpus, visible_gpus
from crosstrain.machine.memory import free_device_memory_mb

HOLDER = """
import sys
from crosstrain.machine.gpus import claim_gpus
print(*(gpu.index for gpu in claim_gpus(int(sys.argv[1]))))
sys.stdin.read()
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def fit(count, allowed=None, **how):
        monkeypatch.setenv("PATH", stand_in_gpus(tmp_path, count, **how)["PATH"])
        for name in GRANT_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        if allowed is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        survey_gpus.cache_clear()

    yield fit
    survey_gpus.cache_clear()


@pytest.mark.parametrize(
    ("allowed", "indices"),
    [(None, "012"), ("2,0", "20"), ("GPU-1111", "1"), ("0,-1,2", "0"), ("", ""), ("7", "")],
)
def test_visible_devices_are_read_as_cuda_reads_them(machine, allowed, indices):
    machine(3, allowed)
    assert "".join(gpu.index for gpu in visible_gpus()) == indices


@pytest.mark.parametrize(
    ("count", "variables", "indices"),
    [
        (3, {}, ""),
        (3, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, ""),
        (3, {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "1,2"}, "1"),
        (3, {"SLURM_JOB_GPUS": "1,2"}, "12"),
        (3, {"SLURM_JOB_GPUS": "1,2", "SLURM_STEP_GPUS": "2"}, "2"),
        (2, {"SLURM_JOB_GPUS": "5,7"}, "01"),
    ],
)
def test_a_slurm_job_takes_only_what_it_was_given(machine, monkeypatch, count, variables, indices):
    machine(count)
    for name, value in (variables | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert "".join(gpu.index for gpu in visible_gpus()) == indices
    assert variables or survey_gpus().why_none == "Slurm gave job 7 no GPU on this node"


def test_a_mig_slice_keeps_its_own_name(machine):
    machine(1, "MIG-1234")
    assert [gpu.uuid for gpu in visible_gpus()] == ["MIG-1234"]


def test_each_way_of_having_no_gpu_has_its_reason(machine):
    machine(1, complaint="Driver/library version mismatch")
    assert "version mismatch" in survey_gpus().why_none
    machine(1, "")
    assert "CUDA_VISIBLE_DEVICES" in survey_gpus().why_none


def test_more_gpus_than_there_are_is_an_error_and_not_a_wait(machine):
    machine(1)
    with pytest.raises(CrosstrainError, match=r"needs 2 GPUs.*offers 1"):
        claim_gpus(2)


def test_jobs_get_different_gpus_and_the_next_waits_for_one_to_die(tmp_path):
    variables, started = stand_in_gpus(tmp_path, 2), []

    def claim():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "-c", HOLDER, "1"]
        started.append(subprocess.Popen(command, env=variables, **pipes))
        return started[-1].stdout.readline().strip()

    try:
        assert [claim(), claim()] == ["0", "1"]
        assert claim().startswith("waiting")
        started[1].kill()
        assert started[2].stdout.readline().strip() == "1"
    finally:
        for process in started:
            process.kill()
            process.communicate()


@pytest.mark.parametrize(("mode", "spare"), [("Default", 40000), ("Exclusive_Process", 0)])
def test_a_gpu_that_admits_one_process_has_no_room_for_another(machine, mode, spare):
    machine(1, mode=mode)
    assert free_device_memory_mb(*visible_gpus()) == spare
