"""Machines for a test: network namespaces on a bridge, inside a namespace with no other network."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from harness.clusters import running, wait_for

# Each node is named by one address, and its routes send from another.
_UP = """
mount -t tmpfs tmpfs /run
mount --bind "$1/hosts" /etc/hosts
ip link add switch type bridge
ip link set switch up
for n in 0 1 2; do
    ip netns add node$n
    ip link add port$n type veth peer name eth0 netns node$n
    ip link set port$n master switch up
    ip -n node$n address add 10.88.0.10$n/24 dev eth0
    ip -n node$n address add 10.88.0.1$n/24 dev eth0
    ip -n node$n address add fd88::1$n/64 dev eth0 nodad
    ip -n node$n link set eth0 up
    ip -n node$n link set lo up
done
touch "$1/started"
exec sleep infinity
"""
# The ranks go round node0 and node1. As Slurm does, it names a task that dies.
_SRUN = """#!/bin/sh
while [ "$1" != sh ]; do case $1 in --ntasks=*) count=${1#*=};; esac; shift; done
for rank in $(seq 0 $((count - 1))); do
    node=node$((rank % 2))
    { SLURM_PROCID=$rank $TASK_PREFIX "$@" || [ -z "$NAMES_TASKS" ] ||
        echo "srun: error: $node: task $rank: Killed"; } &
done
wait
"""
_ENTER = """#!/bin/sh
node=node$((SLURM_PROCID % 2))
exec nsenter --net=/run/netns/$node unshare --uts sh -c 'hostname "$0" && exec "$@"' $node "$@"
"""
STRANGER = 2


def stand_in_srun(folder):
    """Return the folder to put on PATH. With `TASK_PREFIX=on-node`, tasks run on the machines."""
    (tools := folder / "slurm-bin").mkdir()
    for name, script in (("srun", _SRUN), ("on-node", _ENTER)):
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    return tools


@dataclass(frozen=True)
class Machines:
    holder: int

    def on(self, node, *command):
        inside = ["nsenter", f"--target={self.holder}", "--user", "--mount", "--net", "--wd=."]
        return [*inside, "nsenter", f"--net=/run/netns/node{node}", *command]


@contextmanager
def three_machines(folder):
    apart = ["unshare", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*apart, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("needs user and network namespaces")
    names = "".join(f"10.88.0.1{n} node{n}\n" for n in range(3))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    with running([*apart, "sh", "-euc", _UP, "sh", folder], folder / "up.log") as holder:
        wait_for(lambda: (folder / "started").exists() or holder.poll() is not None, "machines")
        assert holder.poll() is None, (folder / "up.log").read_text()
        yield Machines(holder.pid)
