"""Start a job's processes, follow their output, and leave none behind."""

import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_STOPS = (signal.SIGTERM, signal.SIGINT)


@dataclass(frozen=True)
class Line:
    rank: int
    text: str


@dataclass(frozen=True)
class Exit:
    rank: int
    status: int


class Processes:
    """Those still running when its `with` block ends are killed, with their children."""

    def __init__(self) -> None:
        self._started: list[subprocess.Popen[str]] = []
        self._events: queue.SimpleQueue[Line | Exit] = queue.SimpleQueue()

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        running = [process for process in self._started if process.poll() is None]
        for process in running:
            with suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for child in children:
                    with suppress(psutil.Error):
                        child.kill()
        for process in running:
            process.wait()

    def start(
        self,
        rank: int,
        command: Sequence[str],
        variables: Mapping[str, str],
        lock: int | None = None,
        *,
        is_launcher: bool = False,
    ) -> None:
        """A launcher would kill its workers at a Ctrl-C, so it is kept from the terminal's."""
        process = subprocess.Popen(
            command,
            start_new_session=is_launcher,
            preexec_fn=(lambda: _signal_at_parents_end(signal.SIGTERM)) if is_launcher else None,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            pass_fds=[] if lock is None else [lock],
        )
        self._started.append(process)
        reader = threading.Thread(target=self._read, args=(rank, process), daemon=True)
        reader.start()
        threading.Thread(target=self._wait, args=(rank, process, reader), daemon=True).start()

    def _read(self, rank: int, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._events.put(Line(rank, line.rstrip("\n")))

    def _wait(self, rank: int, process: "subprocess.Popen[str]", reader: threading.Thread) -> None:
        status = process.wait()
        # A child of the process may keep the pipe open.
        reader.join(2)
        self._events.put(Exit(rank, status))

    def events(self, seconds: float) -> Iterator[Line | Exit]:
        """What has happened, after waiting this long at most for something to."""
        with suppress(queue.Empty):
            yield self._events.get(timeout=seconds)
            for _ in range(self._events.qsize()):
                yield self._events.get_nowait()

    def started(self) -> bool:
        return bool(self._started)

    def terminate(self) -> None:
        for process in self._started:
            process.terminate()


@contextmanager
def on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    before = [signal.signal(number, lambda *_: action()) for number in _STOPS]
    try:
        yield
    finally:
        for number, handler in zip(_STOPS, before, strict=True):
            signal.signal(number, handler)


def end_with_parent(parent: int) -> None:
    """Kill this process when `parent` ends, even if a framework holds the interpreter then."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if not _signal_at_parents_end(signal.SIGKILL) or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def _signal_at_parents_end(number: signal.Signals) -> bool:
    return sys.platform == "linux" and not _LIBC.prctl(_PR_SET_PDEATHSIG, number.value)
