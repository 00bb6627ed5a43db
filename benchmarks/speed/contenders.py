"""Who is timed, and the processes that each runs in."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import Workload

from crosstrain.backends import load_info
from crosstrain.backends.info import KernelOptions, processor
from crosstrain.bundle import ROOT
from crosstrain.environments.virtual import Environment
from crosstrain.files import cache_root
from crosstrain.launch.job import WorkerSpec
from crosstrain.machine.description import describe_machine
from crosstrain.results.records import WorkerPlacement
from crosstrain.results.timing import Work
from crosstrain.study.schema import Framework

RELEASE = "9d53f48"
_PLAIN = {"tensorflow": "plain_keras"}


@dataclass(frozen=True)
class Contender:
    framework: str
    way: str
    """A preset, `plain` tutorial code, `port`, `products`, or the peer's `eager` or `compiled`."""
    is_release: bool = False
    """Run the first release's source and locks, as git has them."""
    without: str = ""
    """The rewrite to undo."""
    imported_from: str = ""
    """The framework in whose own layers a typed model is given."""
    precision: str = "float32"
    predicts: bool = False
    """A step is the prediction of one example."""

    @property
    def name(self) -> str:
        suffix = " release" * self.is_release + f" without {self.without}" * bool(self.without)
        suffix += f" from {self.imported_from}" * bool(self.imported_from)
        suffix += f" in {self.precision}" * (self.precision != "float32")
        return f"{self.framework} {self.way}{suffix}"

    def given(self, workload: Workload) -> Workload:
        own = workload.imported_from(self.imported_from) if self.imported_from else workload
        return own if self.precision == "float32" else own.in_precision(self.precision)

    @property
    def entry(self) -> str:
        """Name the module here that trains it."""
        if self.way == "plain":
            return _PLAIN.get(self.framework, f"plain_{self.framework}")
        return {"tuned": "worker", "stock": "worker", "port": "ported"}.get(self.way, "fast_torch")

    def variables(self, threads: int) -> dict[str, str]:
        if self.entry == "fast_torch":
            cache = {"TORCHINDUCTOR_CACHE_DIR": str(cache_root() / "inductor")}
            return Contender("torch", "tuned").variables(threads) | cache
        if self.way in ("plain", "port"):
            return {}
        options = KernelOptions("cpu", threads, self.way)
        return load_info(self.framework).variables(options, processor())


def release_tree(folder: Path, commit: str = RELEASE) -> Path:
    tree = folder / "release"
    if not tree.exists():
        tree.mkdir()
        archive = ["git", "-C", ROOT, "archive", commit]
        subprocess.run(["tar", "-xC", tree], input=subprocess.check_output(archive), check=True)
    return tree


class Servers(ExitStack):
    """Start server.py for each contender that is asked for."""

    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__()
        self.folder, self.threads, self.log = folder, threads, folder / "log"
        self._started: dict[Contender, subprocess.Popen[str]] = {}

    def of(self, contender: Contender) -> subprocess.Popen[str]:
        name = contender.framework
        contender = Contender(name, contender.way, contender.is_release)
        if contender not in self._started:
            tree = release_tree(self.folder) if contender.is_release else ROOT
            # Some of the peer's models are torchvision's.
            has_models = contender == Contender("jax", "port") or contender.entry == "fast_torch"
            lock = f"{name}-import" if has_models else name
            environment = Environment(lock, tree / "envs" / f"{lock}.txt")
            environment.build()
            imports = {
                "worker": [f"crosstrain.backends.{name}.backend"],
                "fast_torch": ["torch._dynamo"],
                "ported": [name],
            }.get(contender.entry, [])
            script, log = Path(__file__).with_name("server.py").resolve(), self.log.open("a")
            # Each launch would compile the same step again, which is not what is timed.
            own = {"PYTHONPATH": str(tree / "src"), "JAX_COMPILATION_CACHE_DIR": str(self.folder)}
            server = subprocess.Popen(
                [environment.python, script, contender.entry, *imports],
                env=os.environ | contender.variables(self.threads) | own,
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=self.enter_context(log),
                stderr=log,
                text=True,
                bufsize=1,
            )
            self._started[contender] = self.enter_context(server)
        return self._started[contender]


class Launch(ExitStack):
    """One process of a contender, which is stopped between its turns."""

    def __init__(self, contender: Contender, workload: Workload, servers: Servers) -> None:
        super().__init__()
        self._name, self._size, self._log = contender.name, workload.batch_size, servers.log
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="crosstrain-")))
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address := str(folder / "socket"))
        self._listener.listen()
        self._listener.settimeout(300)
        workload = contender.given(workload)
        is_own, threads = contender.entry == "worker", servers.threads
        request = _assign(contender, workload, folder, threads) if is_own else workload.for_peers()
        request |= {"way": contender.way, "threads": threads, "socket": address}
        request["framework"] = contender.framework
        print(json.dumps(request), file=servers.of(contender).stdin)
        self.answers: list[dict[str, Any]] = []

    def wait_until_warm(self) -> None:
        self._lines = self.enter_context(self._listener.accept()[0]).makefile("rw", buffering=1)
        self._listen()
        self.callback(self._signal, signal.SIGKILL)

    def turn(self, work: Work, steps: int, lead_in: bool) -> tuple[int, float] | None:
        if work != "training":
            return None
        self._signal(signal.SIGCONT)
        print(json.dumps([steps, lead_in]), file=self._lines)
        return steps * self._size, self._listen()

    def _listen(self) -> float:
        if not (line := self._lines.readline()):
            raise RuntimeError(f"{self._name} failed:\n{self._log.read_text()[-3000:]}")
        self.answers.append(json.loads(line))
        self._signal(signal.SIGSTOP)
        return self.answers[-1]["seconds"]

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.answers[0]["pid"], number)


def _assign(contender: Contender, workload: Workload, folder: Path, threads: int) -> dict[str, Any]:
    backend, file = contender.framework, folder / "assignment.json"
    job = workload.train_job(
        Framework(name=backend, backend=backend), contender.way, folder / "run"
    )
    worker_spec = WorkerSpec(
        job=job,
        machine=describe_machine(None, None),
        placement=WorkerPlacement(
            device="cpu", threads=threads, settings=contender.variables(threads)
        ),
        started_at=time.time(),
    )
    described = worker_spec.model_dump(mode="json", exclude_defaults=True)
    # The release reads the job, and two of its fields, under other names.
    work = described["job"]
    work = work | {"stage": "train", "setup": work["config"], "run": work["folder"]}
    file.write_text(json.dumps(described | {"work": work}))
    own = {"is_release": contender.is_release, "without": contender.without}
    own["predicts"] = contender.predicts
    return own | {"backend": backend, "assignment": str(file)}
