"""Ctrl-C and SIGTERM both have the jobs save and end, wherever the signal was sent."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

# `make` and `timeout` pass on a signal that has already come to the whole group.
_ECHO_S = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stop:
    def __init__(self) -> None:
        self.asked_at: float | None = None
        self._jobs: list[psutil.Process] = []
        self._is_listening = False

    def listen(self) -> None:
        """Replace Snakemake's handler, which would wait for the jobs to finish training."""
        if self._is_listening:
            return
        self._is_listening = True
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=_relay, args=(reader, threading.get_ident()), daemon=True).start()

    def _handle(self, number: int, _: object) -> None:
        if self.asked_at is None:
            self.asked_at, self._jobs = time.monotonic(), local_jobs()
            self._send(signal.SIGTERM)
            # Snakemake then cancels what it has submitted.
            raise KeyboardInterrupt
        if number == signal.SIGINT and time.monotonic() - self.asked_at > _ECHO_S:
            self._send(signal.SIGKILL)

    def _send(self, number: signal.Signals) -> None:
        for process in self._jobs:
            with suppress(psutil.Error):
                process.send_signal(number)

    def wait(self) -> None:
        """A shell or a container engine may end before the job inside it has saved."""
        while any(map(_is_job, self._jobs)):
            time.sleep(0.05)


def _relay(wakeups: int, main_thread: int) -> None:
    """After Ctrl-Z any thread may take a signal, and the one that runs handlers would sleep on."""
    while (number := os.read(wakeups, 1)[0]) not in _SIGNALS:
        pass
    signal.pthread_kill(main_thread, number)


def local_jobs() -> list[psutil.Process]:
    """A launcher has a group of its own, and is left to its job, since it kills its workers."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == os.getpgrp():
                found.append(process)
    return found


def _is_job(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and "stage" in process.cmdline()
    return False
