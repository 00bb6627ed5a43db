"""Watch a process group to its end, and say who failed, whichever launcher started it."""

import signal
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from crosstrain import events
from crosstrain.errors import TRANSIENT_STATUS, CrosstrainError, TransientError
from crosstrain.events import Event
from crosstrain.launch.joblog import TAIL_LINES
from crosstrain.launch.processes import Message, on_stop_signals
from crosstrain.launch.ranks import Role
from crosstrain.launch.rendezvous import Rendezvous

ARRIVAL_S = 300.0
"""The last rank must have loaded its framework this long after the first one starts."""
# A failure makes the others fail too. This is long enough to hear of the one that came first.
_AFTERMATH_S = 0.5
_TICK_S = 0.25


class Absent(Exception):
    """A rank is given up, though nothing says that it has ended."""

    def __init__(self, rank: int, cause: str) -> None:
        self.rank, self.cause = rank, cause


class Launched(Protocol):
    def events(self, seconds: float) -> Iterable[tuple[int, Message]]: ...

    def started(self) -> bool:
        """Say whether any rank has started. Until then the group is queued, and is not late."""

    def any_ended(self) -> bool: ...

    def terminate(self) -> None:
        """Ask every rank to save a checkpoint and end."""


@dataclass
class _Process:
    name: str
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=TAIL_LINES))
    error: str | None = None

    def failure(self, cause: str) -> CrosstrainError:
        if not self.tail:
            return TransientError(f"{self.name} {cause}, and printed nothing")
        lines = "".join(f"\n  | {line}" for line in self.tail)
        return TransientError(f"{self.name} {cause}. The end of its log:{lines}")


class Supervisor:
    def __init__(self, roles: Iterable[Role], rendezvous: Path, launched: Launched) -> None:
        self._processes = [_Process(role.name) for role in roles]
        self._rendezvous, self.launched = Rendezvous(rendezvous, len(self._processes)), launched
        self._exits: dict[int, int] = {}
        self._started_at: float | None = None
        self._all_arrived = len(self._processes) == 1

    def wait(self) -> None:
        """Signals are passed on, since the workers save a checkpoint before they end."""
        try:
            with on_stop_signals(self.launched.terminate):
                self._follow()
        except Absent as absence:
            self._log_errors()
            raise self._processes[absence.rank].failure(absence.cause) from None
        if failures := [rank for rank, status in self._exits.items() if status]:
            raise self._explain(min(failures, key=self._innocence))

    def _follow(self) -> None:
        give_up = float("inf")
        while len(self._exits) < len(self._processes) and time.monotonic() < give_up:
            for rank, message in self.launched.events(_TICK_S):
                if isinstance(message, int):
                    self._exits[rank] = message
                else:
                    self._hear(rank, message)
            if any(self._exits.values()):
                give_up = min(give_up, time.monotonic() + _AFTERMATH_S)
            elif not self._all_arrived and self.launched.started():
                self._check_arrivals()

    def _hear(self, rank: int, event: Event) -> None:
        process = self._processes[rank]
        if event.kind == "error":
            process.error = event.text
            return
        if event.kind != "progress":
            process.tail.append(str(event))
        if rank == 0:
            events.send(event)
        elif event.kind != "progress":
            events.send(Event("output", f"[{process.name}] {event}"))

    def _log_errors(self, but: str | None = None) -> None:
        """Log the ranks' errors, `but` the one that explains the failure, which the job logs."""
        for process in self._processes:
            if process.error and process.error != but:
                events.send(Event("output", f"[{process.name}] error: {process.error}"))

    def _check_arrivals(self) -> None:
        arrived = self._rendezvous.posted("address")
        missing = [rank for rank in range(len(self._processes)) if rank not in arrived]
        self._all_arrived = not missing
        self._started_at = self._started_at or time.monotonic()
        if missing and time.monotonic() - self._started_at > ARRIVAL_S:
            raise Absent(missing[0], f"did not arrive within {ARRIVAL_S:.0f} s")

    def _innocence(self, rank: int) -> int:
        """Ranks that merely lose a peer raise an exception or abort, and are never killed."""
        if self._processes[rank].error:
            return 0
        return 1 if self._exits[rank] < 0 and self._exits[rank] != -signal.SIGABRT else 2

    def _explain(self, rank: int) -> CrosstrainError:
        process, status = self._processes[rank], self._exits[rank]
        self._log_errors(but=process.error)
        if process.error:
            text = process.error.strip()
            shared = rank == 0 or self._processes[0].error == process.error
            kind = TransientError if status == TRANSIENT_STATUS else CrosstrainError
            return kind(text if shared else f"{process.name}: {text}")
        if len(self._processes) == 1:
            # The job's log is this worker's, and is shown with the error.
            return TransientError(f"the worker {describe_exit(status)}")
        return process.failure(describe_exit(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"failed with status {status}"
    hint = "; the machine may have run out of memory" if status == -signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"
