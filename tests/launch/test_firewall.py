"""Only a run's own machines can connect to its workers."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from ipaddress import ip_network

import pytest
from harness.backends import targets
from harness.clusters import running
from harness.group_lab import JobLab, wait_until
from harness.machines import STRANGER, stand_in_srun, three_machines
from harness.support import run, tiny_study, write_npz
from psutil import Process

from crosstrain.errors import CrosstrainError
from crosstrain.launch.firewall import peers
from crosstrain.launch.firewall.steering import divert_non_peers
from crosstrain.launch.rendezvous import Rendezvous

PEER, NEIGHBOUR, OTHER = "127.0.0.2", "127.0.1.77", "127.0.0.3"


def connects(source, port):
    target = "::1" if ":" in source else "127.0.0.1"
    try:
        socket.create_connection((target, port), 0.1, (source, 0)).close()
    except TimeoutError:
        return False
    return True


@pytest.mark.parametrize("listens_first", [False, True])
@pytest.mark.parametrize(
    ("bound", "sources", "admitted", "expected"),
    [
        ("127.0.0.1", [PEER, NEIGHBOUR, OTHER], [PEER, "127.0.1.0/24"], [PEER, NEIGHBOUR]),
        ("::ffff:127.0.0.1", [PEER, OTHER], [PEER, "::1"], [PEER]),
        ("::1", ["::1"], ["fd00::/8", "::1"], ["::1"]),
        ("::1", ["::1"], ["0.0.0.0/0", "::2", "1::1", "::1:0:1"], []),
    ],
)
def test_a_socket_takes_its_peers_alone(bound, sources, admitted, expected, listens_first):
    with socket.socket(socket.AF_INET6 if ":" in bound else socket.AF_INET) as listener:
        listener.bind((bound, 0))
        if listens_first:
            listener.listen()
        with divert_non_peers(listener, set(map(ip_network, admitted))):
            listener.listen()
            listener.settimeout(5)
            assert [s for s in sources if connects(s, listener.getsockname()[1])] == expected
            for source in expected:
                connection, (seen, *_) = listener.accept()
                connection.close()
                assert seen.removeprefix("::ffff:") == source


SERVER = """
import socket
with socket.socket() as server:
    server.bind(("127.0.0.1", 0))
    server.listen()
    port = server.getsockname()[1]
    GRACE
    for source in ("127.0.0.3", "127.0.0.2"):
        with socket.socket() as client:
            client.bind((source, 0))
            client.settimeout(0.2)
            print(client.connect_ex(("127.0.0.1", port)) == 0)
    print(server.accept()[1][0])
"""
PREAMBLE = f"""
import os, subprocess, sys, time
from ipaddress import ip_network
from crosstrain.launch.firewall import gate, watch
peers = {{ip_network("{PEER}")}}
"""
# Root may filter a TCP socket, but on a recent kernel a user may not.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all"] if os.getuid() == 0 else []


def test_under_the_gate_a_socket_is_closed_to_strangers_from_its_first_moment(tmp_path):
    script = f"""{PREAMBLE}
if gate.install_gate(lambda: peers):
    subprocess.run([sys.executable, "-Sc", {SERVER.replace("GRACE", "")!r}], check=True)
"""
    said = run([*UNPRIVILEGED, sys.executable, "-c", script], cwd=tmp_path, timeout=60).stdout
    if not said:
        pytest.skip("this system does not allow the gate")
    assert said.split() == ["False", "True", PEER]


def test_the_watch_finds_a_socket_and_cuts_off_a_stranger_who_came_first(tmp_path):
    early = f"""
    early = socket.create_connection(("127.0.0.1", port), 20, ("{OTHER}", 0))
    taken = server.accept()
    watch.start_watch(peers)
    print(early.recv(1))
    time.sleep(0.5)
"""
    script = PREAMBLE + SERVER.replace("GRACE", early)
    said = run([*UNPRIVILEGED, sys.executable, "-c", script], cwd=tmp_path, timeout=60).stdout
    assert said.split() == ["b''", "False", "True", PEER]


def test_a_user_can_admit_further_networks(tmp_path, monkeypatch):
    rendezvous = Rendezvous(tmp_path, 1)
    monkeypatch.setenv(peers.NETWORKS_VARIABLE, "10.1.2.3/16, fd00::/64")
    peers.announce_machine(rendezvous, 0)
    assert set(map(ip_network, ["10.1.0.0/16", "fd00::/64"])) < peers.announced_networks(rendezvous)
    assert not peers.trusts_everyone()
    monkeypatch.setenv(peers.NETWORKS_VARIABLE, "node1")
    with pytest.raises(CrosstrainError, match="CROSSTRAIN_PEER_NETWORKS: 'node1'"):
        peers.announce_machine(rendezvous, 0)


KNOCK = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
def connects(address):
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as client:
        client.settimeout(2)
        return client.connect_ex(tuple(address)) == 0
print(json.dumps(list(ThreadPoolExecutor(64).map(connects, json.loads(sys.argv[1])))))
"""
PORTS = """
import json, psutil
print(json.dumps([c.laddr for c in psutil.net_connections("tcp") if c.status == "LISTEN"]))
"""
SERVERS = {"strategy": "parameter_server", "servers": 1}
# As on a kernel older than 5.6.
WITHOUT_GATE = """
from crosstrain.cli import main
from crosstrain.launch import agent
agent.install_gate = lambda peers: False
main()
"""


def assert_only_peers_connect(folder, framework, distribute, variables=()):
    lab = JobLab(folder)
    write_npz(folder / "data.npz")
    distribute = {"workers": 2, "launcher": "slurm"} | distribute
    study = tiny_study(epochs=100_000, distribute=distribute, execution={"threads": 1})
    outcome = lab.train(lab.config(study), framework)
    variables = (
        os.environ
        | dict(variables)
        | {
            "PATH": f"{stand_in_srun(folder)}:{os.environ['PATH']}",
            "TASK_PREFIX": "on-node setpriv --bounding-set=-all",
            # Nothing listens there, so a worker that asked the proxy would find no peer.
            "http_proxy": "http://127.0.0.1:9",
        }
    )

    def ask(node, script, *arguments):
        command = machines.on(node, sys.executable, "-c", script, *map(json.dumps, arguments))
        return json.loads(subprocess.check_output(command))

    with (
        three_machines(folder) as machines,
        running(machines.on(0, *lab.command()), folder / "log", cwd=folder, env=variables) as job,
    ):
        wait_until(lambda: job.poll() is not None or list(outcome.checkpoints.glob("step-*")))
        assert job.poll() is None, (folder / "log").read_text()
        # A framework may take a knock for a broken peer, and the kernel answers without it.
        for process in Process(job.pid).children(recursive=True):
            process.suspend()
        for node in (0, 1):
            own = [f"10.88.0.1{node}", f"10.88.0.10{node}", f"fd88::1{node}"]
            addresses = Counter(
                (host, port)
                for bound, port in ask(node, PORTS)
                for host in own
                if bound in (host, "::") or (bound == "0.0.0.0" and "." in host)
            )
            assert ask(STRANGER, KNOCK, sorted(addresses)) == [False] * len(addresses)
            # A decoy is alone on its port once the framework has closed its own socket.
            served = [address for address, count in addresses.items() if count > 1]
            assert served or node == 1
            assert ask(1 - node, KNOCK, served) == [True] * len(served), served


@pytest.mark.slow
@pytest.mark.parametrize("target", targets("firewall", devices=["cpu"]))
def test_workers_on_two_machines_train_and_a_third_cannot_connect(tmp_path, target):
    assert_only_peers_connect(tmp_path, target.backend, {})


@pytest.mark.slow
def test_so_do_parameter_servers(tmp_path):
    assert_only_peers_connect(tmp_path, "tensorflow", SERVERS)


@pytest.mark.slow
@pytest.mark.parametrize("target", targets("firewall", devices=["cpu"]))
def test_so_do_workers_on_a_system_without_the_gate(tmp_path, target):
    (tmp_path / "agent.py").write_text(WITHOUT_GATE)
    variables = {"CROSSTRAIN_AGENT_COMMAND": f"{sys.executable} {tmp_path / 'agent.py'}"}
    assert_only_peers_connect(tmp_path, target.backend, {}, variables)
