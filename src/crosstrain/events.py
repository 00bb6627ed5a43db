"""What a process tells the user, apart from whatever it or a library prints.

A worker sends its events to its job as JSON lines, on a file descriptor of their own. A job gives
them to its log. Any other process prints them.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

CHANNEL_VARIABLE = "CROSSTRAIN_EVENTS_FD"
_BAR_INTERVAL_S = 0.5
_STATUS_INTERVAL_S = 5


class Event(NamedTuple):
    kind: Literal["output", "note", "status", "warning", "error", "progress", "ready"]
    """`output` is a line that was printed, and `ready` is a process's word that it has started."""
    text: str = ""
    done: int = 0
    total: int = 0

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}" if self.kind in ("warning", "error") else self.text

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: str) -> "Event":
        try:
            return cls(*json.loads(line))
        except (ValueError, TypeError):  # Its sender was killed while it wrote.
            return cls("output", line)


class Feed:
    """A file of events, for a reader that may be on another machine."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset = path, 0

    def write(self, event: Event) -> None:
        # Closed each time, since NFS shows other machines only what has been.
        with self.path.open("ab") as file:
            file.write(event.encode())

    def read(self) -> list[Event]:
        """Return the events that are whole and new."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._offset += len(whole + newline)
        return [Event.decode(line) for line in whole.decode().split("\n") if newline]


def _print(event: Event) -> None:
    if event.kind not in ("progress", "ready"):
        print(event, file=sys.stderr if event.kind == "error" else sys.stdout, flush=True)


_receivers: list[Callable[[Event], None]] = [_print]
_bar_due_at = 0.0


@contextmanager
def sent_to(receiver: Callable[[Event], None]) -> Iterator[None]:
    _receivers.append(receiver)
    try:
        yield
    finally:
        _receivers.pop()


def connect() -> None:
    """Send events to the process that started this one, if it listens."""
    if descriptor := os.environ.pop(CHANNEL_VARIABLE, None):
        os.set_inheritable(int(descriptor), False)
        channel = os.fdopen(int(descriptor), "wb")

        def write(event: Event) -> None:
            channel.write(event.encode())
            channel.flush()

        _receivers.append(write)


def send(event: Event) -> None:
    _receivers[-1](event)


def note(text: str) -> None:
    """Say something in the terminal and the log."""
    send(Event("note", text))


def status(text: str) -> None:
    """Say how things stand. The log keeps it, and on a screen the next one takes its place."""
    send(Event("status", text))


def warn(text: str) -> None:
    send(Event("warning", text))


def error(text: str) -> None:
    """Say why this process is about to fail."""
    send(Event("error", text))


def progress(done: int, total: int, text: str) -> None:
    """Move the terminal's bar. Calls that come too fast are dropped."""
    global _bar_due_at
    if (now := time.monotonic()) > _bar_due_at:
        _bar_due_at = now + _BAR_INTERVAL_S
        send(Event("progress", text, done, total))


class Progress:
    """A status every few seconds, which reads as well in a log as in a terminal."""

    def __init__(self, action: str, total: int | None, unit: str, per_unit: int = 1) -> None:
        self._action, self._total, self._unit, self._per_unit = action, total, unit, per_unit
        self._shown_at = time.monotonic()
        self.done = 0

    def advance(self, amount: int) -> None:
        self.done += amount
        if time.monotonic() - self._shown_at >= _STATUS_INTERVAL_S:
            self._shown_at = time.monotonic()
            self.show()

    def show(self) -> None:
        digits = int(self._per_unit > 1)
        amounts = (self.done, self._total) if self._total else (self.done,)
        counted = " of ".join(f"{amount / self._per_unit:,.{digits}f}" for amount in amounts)
        status(f"{self._action} {counted} {self._unit}")
