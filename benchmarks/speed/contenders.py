"""Who is timed, and the process that each runs in."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import Workload

from crosstrain.backends import load_info
from crosstrain.backends.info import KEEP_FREED_MEMORY, KernelOptions
from crosstrain.bundle import ROOT
from crosstrain.environments.virtual import Environment
from crosstrain.files import cache_root
from crosstrain.machine.description import describe_machine, processor
from crosstrain.results.records import Keys, Placement
from crosstrain.stages.job import WorkerSpec
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import Framework

TORCH = "2.13.0"
RELEASE = "9d53f48"


@dataclass(frozen=True)
class Contender:
    framework: str
    way: str
    entry: str
    """The module here that measures it."""
    expected_gflops: float
    """Only to choose a number of steps."""
    is_release: bool = False
    """It runs the first release's source and locks, as git has them."""

    @property
    def name(self) -> str:
        return f"{self.framework} {self.way}{' release' if self.is_release else ''}"

    def variables(self, threads: int) -> dict[str, str]:
        if self.framework == "torch":
            return KEEP_FREED_MEMORY | {
                "TORCHINDUCTOR_CACHE_DIR": str(_torch_folder() / "compiled")
            }
        if self.way == "fit":
            return {}
        return load_info(self.framework).variables(
            KernelOptions("cpu", threads, self.way), processor()
        )

    def python(self, tree: Path = ROOT) -> Path:
        if self.framework == "torch":
            return _torch_python()
        environment = Environment(self.framework, tree / "envs" / f"{self.framework}.txt")
        environment.build()
        return environment.python


CONTENDERS = (
    Contender("tensorflow", "tuned", "worker", 180),
    Contender("tensorflow", "tuned", "worker", 180, is_release=True),
    Contender("tensorflow", "fit", "plain_keras", 50),
    Contender("tensorflow", "stock", "worker", 50),
    Contender("tensorflow", "stock", "worker", 50, is_release=True),
    Contender("torch", "eager", "fast_torch", 90),
    Contender("torch", "compiled", "fast_torch", 90),
    Contender("paddle", "tuned", "worker", 180),
    Contender("paddle", "tuned", "worker", 180, is_release=True),
    Contender("paddle", "fit", "plain_paddle", 15),
    Contender("paddle", "stock", "worker", 15),
    Contender("paddle", "stock", "worker", 15, is_release=True),
)


def _torch_folder() -> Path:
    return cache_root() / "envs" / f"bench-torch-{TORCH}"


def _torch_python() -> Path:
    folder = _torch_folder()
    python = folder / "bin" / "python"
    if not (folder / "complete").exists():
        print(f"installing PyTorch {TORCH} in {folder}, once", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        # With pip, which honours a machine's own source for the small CPU build.
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, f"torch=={TORCH}", "numpy"], check=True)
        (folder / "complete").touch()
    return python


def release_tree(folder: Path) -> Path:
    tree = folder / "release"
    if not tree.exists():
        tree.mkdir()
        archive = ["git", "-C", ROOT, "archive", RELEASE]
        subprocess.run(["tar", "-xC", tree], input=subprocess.check_output(archive), check=True)
    return tree


class Server:
    """See server.py."""

    def __init__(self, contender: Contender, threads: int, folder: Path) -> None:
        self.contender, self.threads, self.folder = contender, threads, folder
        self.log = folder / f"{contender.name}.log"
        imports = {
            "worker": [f"crosstrain.backends.{contender.framework}.backend"],
            "fast_torch": ["torch._dynamo"],
        }.get(contender.entry, [])
        tree = release_tree(folder) if contender.is_release else ROOT
        variables = contender.variables(threads) | {"PYTHONPATH": str(tree / "src")}
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [
                    contender.python(tree),
                    tree / "benchmarks/speed/server.py",
                    contender.entry,
                    *imports,
                ],
                env=os.environ | variables,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )

    def wait_until_ready(self) -> None:
        self._expect("ready")

    def close(self) -> None:
        self._process.communicate()

    def measure(self, workload: Workload, seconds: float) -> dict[str, float]:
        step_gflop = workload.graph.training_flops * workload.batch_size / 1e9
        steps = max(3, round(seconds * self.contender.expected_gflops / step_gflop) + 1)
        answer = self.folder / "answer.json"
        request = {"contender": self.contender.name, "threads": self.threads, "answer": str(answer)}
        own = self.contender.entry == "worker"
        request |= self._assign(workload, steps) if own else workload.for_peers(steps)
        print(json.dumps(request), file=self._process.stdin)
        self._expect("0")
        return json.loads(answer.read_text())

    def _assign(self, workload: Workload, steps: int) -> dict[str, Any]:
        backend, run = self.contender.framework, self.folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        job = TrainJob(
            setup=workload.setup(self.contender.way),
            framework=Framework(name=backend, backend=backend),
            seed=0,
            data=workload.prepared(steps),
            graph=self.folder / "graph.json",
            run=run,
            checkpoints=run / "checkpoints",
            keys=Keys(**dict.fromkeys(Keys.model_fields, "bench")),
        )
        workload.graph.write(job.graph)
        settings = self.contender.variables(self.threads)
        worker_spec = WorkerSpec(
            job=job,
            machine=describe_machine(None, None),
            placement=Placement(device="cpu", threads=self.threads, settings=settings),
            started_at=time.time(),
        )
        file = self.folder / "assignment.json"
        described = worker_spec.model_dump(mode="json", exclude_defaults=True)
        described["job"]["stage"] = "train"
        # The release reads the job under another name.
        file.write_text(json.dumps(described | {"work": described["job"]}))
        return {"backend": backend, "assignment": str(file), "run": str(run)}

    def _expect(self, reply: str) -> None:
        if self._process.stdout.readline().strip() != reply:
            raise RuntimeError(f"{self.contender.name} failed:\n{self.log.read_text()[-3000:]}")
