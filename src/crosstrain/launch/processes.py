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
from functools import partial
from typing import IO, Any, TypeAlias

import psutil

from crosstrain.events import CHANNEL_VARIABLE, Event
from crosstrain.launch.forking import Forked, ForkServer

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_STOPS = (signal.SIGTERM, signal.SIGINT)
Process: TypeAlias = "subprocess.Popen[str] | Forked"
Message = Event | int
"""An event or a printed line of a process, or at last its exit status."""


def spawn(
    command: Sequence[str],
    variables: Mapping[str, str],
    hear: Callable[[Message], None],
    lock: int | None = None,
    **options: Any,
) -> "subprocess.Popen[str]":
    """Start a process, whose messages threads give to `hear`."""
    with _pipes() as (ours, (output, channel)):
        process = subprocess.Popen(
            command,
            env={**variables, CHANNEL_VARIABLE: str(channel)},
            stdout=output,
            stderr=output,
            encoding="utf-8",
            pass_fds=[channel] if lock is None else [channel, lock],
            **options,
        )
    _follow(process, ours, hear)
    return process


@contextmanager
def _pipes() -> Iterator[tuple[list[IO[str]], tuple[int, ...]]]:
    """Yield both ends of a process's output and of its events, and then close the far ones."""
    ours, theirs = zip(os.pipe(), os.pipe(), strict=True)
    try:
        yield [os.fdopen(each, encoding="utf-8", errors="replace") for each in ours], theirs
    finally:
        for descriptor in theirs:
            os.close(descriptor)


def _follow(process: Process, pipes: Sequence[IO[str]], hear: Callable[[Message], None]) -> None:
    def read(pipe: IO[str], parse: Callable[[str], Event]) -> None:
        with pipe:
            for line in pipe:
                hear(parse(line.rstrip("\n")))

    def wait() -> None:
        status = process.wait()
        # A child of the process may keep a pipe open.
        deadline = time.monotonic() + 2
        for reader in readers:
            reader.join(max(0, deadline - time.monotonic()))
        hear(status)

    parsed = zip(pipes, (partial(Event, "output"), Event.decode), strict=True)
    readers = [threading.Thread(target=read, args=each, daemon=True) for each in parsed]
    for thread in (*readers, threading.Thread(target=wait, daemon=True)):
        thread.start()


class Processes:
    """Child processes. Any that outlive the `with` block are killed, with their own children."""

    def __init__(self) -> None:
        self._started: list[Process] = []
        self._events: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()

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
        server: ForkServer | None = None,
    ) -> None:
        """A launcher would kill its workers at a Ctrl-C, so it is kept from the terminal's."""

        def hear(message: Message) -> None:
            self._events.put((rank, message))

        if server:
            with _pipes() as (ours, (output, channel)):
                descriptors = [output, output, channel, *filter(None, [lock])]
                forked = server.fork(command[len(server.start) :], variables, descriptors)
            if forked:
                _follow(forked, ours, hear)
                self._started.append(forked)
                return
        process = spawn(
            command,
            variables,
            hear,
            lock,
            stdin=subprocess.DEVNULL,
            start_new_session=is_launcher,
            preexec_fn=(lambda: _signal_at_parents_end(signal.SIGTERM)) if is_launcher else None,
        )
        self._started.append(process)

    def events(self, seconds: float) -> Iterator[tuple[int, Message]]:
        """Yield each new message with its rank, after waiting this long at most for the first."""
        with suppress(queue.Empty):
            yield self._events.get(timeout=seconds)
            for _ in range(self._events.qsize()):
                yield self._events.get_nowait()

    def started(self) -> bool:
        return bool(self._started)

    def any_ended(self) -> bool:
        return any(process.poll() is not None for process in self._started)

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
