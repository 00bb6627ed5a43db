"""What happens when a member of a team fails. Paddle starts the faster, and none of it differs."""

import signal
import sys
import time

import pytest
from harness.group_lab import JobLab, has_ended, wait_until
from harness.support import read_rows, tiny_study, write_npz

from crosstrain.errors import CrosstrainError
from crosstrain.launch import supervisor
from crosstrain.launch.joblog import JobLog
from crosstrain.launch.processes import Processes
from crosstrain.launch.ranks import Role
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.machine.cores import divide_cores


def test_a_run_survives_a_dead_worker_a_dead_supervisor_and_a_request_to_stop(tmp_path):
    lab = JobLab(tmp_path)
    write_npz(tmp_path / "data.npz")
    config = lab.config(tiny_study(epochs=100_000, distribute={"workers": 2}))
    outcome = lab.train(config, "paddle")

    def saved():
        return max((int(f.stem[5:]) for f in outcome.checkpoints.glob("step-*")), default=0)

    def workers_once_training(job):
        before = saved()
        wait_until(lambda: saved() > before or job.poll() is not None)
        found = {a: each for each in job.children() for a in each.cmdline() if "--rank" in a}
        return found["--rank=0"], found["--rank=1"]

    with lab.started() as job:
        workers = workers_once_training(job)
        workers[1].kill()
        printed = job.communicate(timeout=30)[0]
        assert job.returncode == 1
        assert "error: worker 1 was ended by SIGKILL" in printed
        assert "| epoch " in printed.partition("The end of its log:")[2]
        assert all(map(has_ended, workers))

    step = saved()
    with lab.started() as job:
        workers = workers_once_training(job)
        job.kill()
        wait_until(lambda: all(map(has_ended, workers)), 10)
        assert f"resuming from step {step}\n" in job.communicate()[0]

    with lab.started() as job:
        workers = workers_once_training(job)
        job.send_signal(signal.SIGTERM)
        printed = job.communicate(timeout=60)[0]
        assert f"error: stopped on request, with a checkpoint saved at step {saved()};" in printed
    assert [int(row["step"]) for row in read_rows(outcome.files.steps)] == list(range(saved()))


PREAMBLE = "import os, sys, time; from crosstrain import events; events.connect()"


def supervise(folder, *scripts):
    """Each script is a member. Returns the failure, once the processes are gone."""
    members = [Role(f"worker {rank}", rank) for rank in range(len(scripts))]
    log = JobLog("run", folder / "log")
    with pytest.raises(CrosstrainError) as failure, log.capturing(), Processes() as processes:
        for rank, script in enumerate(scripts):
            processes.start(rank, [sys.executable, "-uc", f"{PREAMBLE}\n{script}"], {})
        supervisor.Supervisor(members, folder, processes).wait()
    assert all(process.poll() is not None for process in processes._started)
    return str(failure.value)


def test_a_worker_that_never_arrives_is_named_with_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "ARRIVAL_S", 3)
    Rendezvous(tmp_path, 2).post("address", 0, "127.0.0.1:1")
    start = time.monotonic()
    message = supervise(tmp_path, "time.sleep(600)", "print('loading'); time.sleep(600)")
    assert message == "worker 1 did not arrive within 3 s. The end of its log:\n  | loading"
    assert time.monotonic() - start < 60


def test_the_worker_with_the_cause_is_blamed_and_not_one_that_lost_its_peer(tmp_path):
    flag = repr(str(tmp_path / "flag"))
    lost_peer = f"while not os.path.exists({flag}): time.sleep(0.01)\nsys.exit('connection reset')"
    cause = f"events.error('the disk is full'); open({flag}, 'w'); sys.exit(1)"
    assert supervise(tmp_path, lost_peer, cause) == "worker 1: the disk is full"


def test_a_printed_line_goes_to_the_log_alone_whatever_its_wording(tmp_path, capsys):
    lines = ["error: a library's own", "warning: another", "epoch 1 of something", "the last"]
    script = f"print(*{lines}, sep='\\n'); sys.exit(3)"
    assert supervise(tmp_path, script) == "the worker failed with status 3"
    assert (tmp_path / "log").read_text().splitlines() == lines
    assert capsys.readouterr().err == ""


def test_events_reach_the_terminal_and_output_after_an_error_is_kept(tmp_path, capsys):
    script = "events.note('a'); events.warn('b'); events.error('c\\nd'); print('e'); sys.exit(1)"
    assert supervise(tmp_path, script) == "c\nd"
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["a", "e", "warning: b"]
    assert capsys.readouterr().err == "run: a\nrun: warning: b\n"


def test_each_worker_has_cores_of_its_own_unless_there_are_too_few():
    assert divide_cores((0, 8, 1, 9, 2), 2) == [(0, 8), (1, 9)]
    assert divide_cores((4, 5), 3) == [(4, 5)] * 3
    assert divide_cores((), 2) == [(), ()]
