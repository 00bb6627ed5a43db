"""Real schedulers for the cluster tests, each private to the test that starts it."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from crosstrain.files import sha256_of
from harness.support import REPOSITORY, TOOLS, run

# What tests/cluster/setup installs, and the image layers, which outlast a checkout.
KEPT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crosstrain-tests"
PROFILES = REPOSITORY / "profiles"
FEW_ROUNDS = ("--config", "timing={budget: 0.1}")


def wait_for(condition, what, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, log, **how):
    """A process, and all that it starts, for the length of the block."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, **how
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def study_command(folder, *options):
    """Runs `folder/study.yaml`, or without that file the default study."""
    study = ["--configfile", folder / "study.yaml"] if (folder / "study.yaml").exists() else []
    snakefile = ["--snakefile", REPOSITORY / "Snakefile", "--directory", folder]
    return [TOOLS / "snakemake", *snakefile, *study, *options]


def models_of(folder):
    files = folder.glob("results/*/runs/*/*/*/model.safetensors")
    return {str(file.relative_to(folder)): sha256_of(file) for file in files}


def speed_bases(folder):
    (summary,) = folder.glob("results/*/summary.json")
    return {each["basis"] for each in json.loads(summary.read_text())["comparisons"]}


@dataclass(frozen=True)
class Slurm:
    """node1 and node2, each with four CPUs in Slurm's books, reached from the host `head`."""

    init: int
    configuration: Path

    def on_head(self, *command, cwd=REPOSITORY):
        namespaces = ["--mount", "--net", "--uts", "--pid"]
        enter = ["nsenter", f"--target={self.init}", *namespaces, f"--wdns={cwd}"]
        return [*enter, "env", f"SLURM_CONF={self.configuration}", *command]

    def output(self, *command):
        return run(self.on_head(*command), cwd=REPOSITORY).stdout

    def study_command(self, folder, *options):
        """Nothing can be downloaded in here: build the environments or images first."""
        profile = ["--profile", PROFILES / "slurm", "--slurm-status-command=squeue", "--jobs=2"]
        # The plugin's waits suit a cluster that many share.
        eager = ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
        return self.on_head(*study_command(folder, *profile, *eager, *options))

    def cut_off(self, node):
        """Kill all that runs on a node, and spare the controller its five minutes of doubt."""
        for pid in self.output("ip", "netns", "pids", node).split():
            subprocess.run(self.on_head("kill", "-KILL", pid), capture_output=True)
        self.output("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def jobs(self):
        """Every job so far, as the fields that scontrol shows."""
        lines = self.output("scontrol", "--oneliner", "show", "job").splitlines()
        return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines if "JobId=" in line]


@contextmanager
def slurm_cluster(folder):
    apart = ["--mount", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    start = ["unshare", *apart, REPOSITORY / "tests" / "cluster" / "slurm-up", folder]
    with running(start, folder / "up.log") as holder:
        wait_for(lambda: (folder / "started").exists() or holder.poll() is not None, "Slurm")
        assert holder.poll() is None, (folder / "up.log").read_text()
        slurm = Slurm(psutil.Process(holder.pid).children()[0].pid, folder / "etc/slurm.conf")
        idle = slurm.on_head("sinfo", "--noheader", "--partition=main", "--format=%t %D")
        wait_for(
            lambda: subprocess.run(idle, capture_output=True, text=True).stdout == "idle 2\n",
            f"two idle nodes; the logs are in {folder}",
            pause=0.5,
        )
        yield slurm
