"""Keep a study's trackers running beside a run. Whatever goes wrong with them is a warning."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosstrain import events
from crosstrain.environments.virtual import Environment
from crosstrain.launch.processes import Message, spawn
from crosstrain.machine.description import describe_machine
from crosstrain.machine.gpus import choose_device, visible_gpus
from crosstrain.results.records import as_written
from crosstrain.scratch import scratch_folder
from crosstrain.tracking import Watch

if TYPE_CHECKING:
    from crosstrain.stages.train import TrainJob

STARTUP_PATIENCE_S = 30.0
FINISH_PATIENCE_S = 120.0
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASS")


class Sidecar:
    def __init__(self, command: list[str], watch: Watch, scratch: Path) -> None:
        self._watch = watch
        file = scratch / f"{watch.tracker}.json"
        file.write_text(watch.model_dump_json(), encoding="utf-8")
        self._said: deque[str] = deque(maxlen=20)
        self._error = ""
        self._started, self._ended = threading.Event(), threading.Event()
        self._given_up = False
        self._process = spawn(
            [*command, "tracker", str(file)],
            {"WANDB_ERROR_REPORTING": "false", **os.environ},
            self._hear,
            stdin=subprocess.PIPE,
            # Ctrl-C is for the run. The tracker still has the last steps to record.
            start_new_session=True,
        )

    def wait_for_startup(self) -> None:
        if not self._started.wait(STARTUP_PATIENCE_S):
            self._warn(f"not ready after {STARTUP_PATIENCE_S:g} s; it catches up if it starts")

    def ask_to_finish(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        try:
            self._process.wait(self._watch.patience_s)
        except subprocess.TimeoutExpired:
            self._warn(f"did not finish within {self._watch.patience_s:g} s, and was ended")
        finally:
            if self._process.returncode is None:
                self._given_up = True
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        self._ended.wait(3)

    def _hear(self, message: Message) -> None:
        if isinstance(message, int):
            self._end(message)
        elif message.kind == "ready":
            self._started.set()
        elif message.kind == "error":
            self._error = message.text
        else:
            self._said.append(message.text)

    def _end(self, status: int) -> None:
        if status and not self._given_up:
            said = " ".join(without_secrets(self._error or " ".join(self._said)).split())
            cause = said[:600] or f"exit status {status}"
            self._warn(f"failed, which does not affect the run: {cause}")
        self._started.set()
        self._ended.set()

    def _warn(self, text: str) -> None:
        events.warn(f"tracking.{self._watch.tracker}: {text}")


@contextmanager
def tracked(job: "TrainJob", results: Path, hardware: str | None) -> Iterator[None]:
    """Entering waits until the trackers have started up, so that this disturbs no timing."""
    if job.tracking is None:
        yield
        return
    sidecars: list[Sidecar] = []
    with ExitStack() as stack:
        try:
            environment = Environment.bundled("tracking")
            environment.build()
            scratch = stack.enter_context(scratch_folder())
            for watch in _watches(job, results, hardware):
                sidecars.append(Sidecar(environment.command, watch, scratch))
                stack.callback(sidecars[-1].wait)
        except Exception as error:  # In a container even the installer may be missing.
            cause = without_secrets(" ".join(str(error).split()))
            events.warn(f"tracking: could not start, which does not affect the run: {cause}")
        for sidecar in sidecars:
            stack.callback(sidecar.ask_to_finish)
        for sidecar in sidecars:
            sidecar.wait_for_startup()
        yield


def _watches(job: "TrainJob", results: Path, hardware: str | None) -> Iterator[Watch]:
    assert job.tracking
    gpu = visible_gpus()[0] if choose_device(job.config) == "gpu" else None
    machine = describe_machine(hardware, gpu)
    watch = Watch(
        tracker="tensorboard",
        run=job.folder,
        results=results,
        name=f"{job.config.name}/{job.framework.name}/seed{job.seed}",
        hardware=machine.hardware,
        config={"study": results.name, "hardware": machine.hardware, **_config(job)},
        patience_s=FINISH_PATIENCE_S,
    )
    if job.tracking.tensorboard:
        yield watch
    if job.tracking.wandb:
        yield watch.model_copy(update={"tracker": "wandb", "wandb": job.tracking.wandb})


def _config(job: "TrainJob") -> dict[str, Any]:
    config = job.config
    experiment, data = as_written(config.experiment), as_written(config.dataset)
    # These may hold credentials, and the config leaves the machine.
    data.pop("url", None)
    experiment["distribute"].pop("spark", None)
    del experiment["sweep"]
    return {
        "experiment": config.name,
        "framework": job.framework.name,
        "seed": job.seed,
        **experiment,
        "data": data,
        "layers": as_written(config.model)["layers"],
        "key": job.keys.result,
    }


def without_secrets(text: str) -> str:
    """A client that rejects a key may quote it."""
    for name, value in os.environ.items():
        if len(value.strip()) >= 8 and any(word in name for word in _SECRET_WORDS):
            text = text.replace(value.strip(), f"<{name}>")
    return text
