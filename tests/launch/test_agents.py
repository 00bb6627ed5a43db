"""Real agents and workers, started on loopback by a stand-in for srun."""

import os
import socketserver
import sys
import threading

import pytest
from harness.backends import targets
from harness.group_lab import JobLab, has_ended, wait_until
from harness.machines import stand_in_srun
from harness.support import run, tiny_study, write_npz

ON_SLURM = {"workers": 2, "launcher": "slurm"}
ON_LOOPBACK = """
import socket
from crosstrain.cli import main
socket.gethostname = lambda: "127.0.0.1"
main()
"""


@pytest.mark.parametrize(
    ("names_tasks", "cause"),
    [
        ("yes", "was lost with its agent (srun: Killed)"),
        pytest.param("", "was lost with its agent, which gives no sign", marks=pytest.mark.slow),
    ],
)
def test_a_killed_agents_rank_is_named_and_not_the_peer_that_lost_it(tmp_path, names_tasks, cause):
    lab = JobLab(tmp_path)
    write_npz(tmp_path / "data.npz")
    outcome = lab.train(lab.config(tiny_study(epochs=100_000, distribute=ON_SLURM)), "paddle")
    (tmp_path / "agent.py").write_text(ON_LOOPBACK)
    variables = os.environ | {
        "PATH": f"{stand_in_srun(tmp_path)}:{os.environ['PATH']}",
        "NAMES_TASKS": names_tasks,
        "CROSSTRAIN_AGENT_COMMAND": f"{sys.executable} {tmp_path / 'agent.py'}",
    }
    with lab.started(env=variables) as job:
        wait_until(lambda: job.poll() is not None or list(outcome.checkpoints.glob("step-*")))
        assert job.poll() is None, job.communicate()[0]
        started = job.children(recursive=True)
        next(each for each in started if each.cmdline()[-2:] == ["--agent", "--rank=1"]).kill()
        assert f"error: worker 1 {cause}" in job.communicate(timeout=120)[0]
        wait_until(lambda: all(map(has_ended, started)), 30)
    assert not list(tmp_path.glob(".crosstrain/rendezvous/*"))


@pytest.mark.parametrize("target", targets("proxy", devices=["cpu"], quick=()))
def test_workers_find_each_other_without_the_users_proxy(tmp_path, target):
    asked = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    lab = JobLab(tmp_path)
    write_npz(tmp_path / "data.npz")
    outcome = lab.train(lab.config(tiny_study(distribute={"workers": 2})), target.backend)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = "http://{}:{}".format(*proxy.server_address)
        variables = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), address)
        run(lab.command(), cwd=tmp_path, env=os.environ | variables | {"no_proxy": ""}, timeout=300)
        proxy.shutdown()
    assert outcome.record.placement.workers == 2
    assert asked == []
