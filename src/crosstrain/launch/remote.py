"""The supervisor's side of a process group that Slurm or Spark starts."""

import os
import re
import shlex
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from crosstrain import events, workspace
from crosstrain.bundle import OWN_COMMAND
from crosstrain.errors import TransientError
from crosstrain.files import write_atomically
from crosstrain.launch import agent
from crosstrain.launch.job import Placement, WorkerJob
from crosstrain.launch.joblog import TAIL_LINES
from crosstrain.launch.processes import Message, Processes
from crosstrain.launch.ranks import roles_of
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.launch.supervisor import Absent, Supervisor, describe_exit
from crosstrain.scratch import owning, remove_abandoned

COMMAND_VARIABLE = "CROSSTRAIN_AGENT_COMMAND"
"""A rule whose workers run in a container sets it to the command that starts crosstrain there."""
_WINDING_UP_S = 20.0
# A launcher can end before a shared file system shows the last thing that its agents wrote.
_LAST_WORDS_S = 2.0
_ROLL_CALL_S = 6.0


@dataclass(frozen=True)
class Launcher:
    name: str
    command: Callable[[list[str]], list[str]]
    """Wraps a command so that it runs once for each rank, with `--rank=N` added."""
    threads: int
    task_ended: re.Pattern[str]
    """Matches the launcher's line about an agent that died, with its `rank` and `how`."""
    variables: dict[str, str] = field(default_factory=dict)
    on_one_machine: bool = False


@contextmanager
def start_remotely(
    launcher: Launcher, job: WorkerJob, placement: Placement
) -> Iterator[Supervisor]:
    # In the working directory, which every machine must see in any case.
    folder, roles = (workspace.RENDEZVOUS / uuid.uuid4().hex[:12]).absolute(), roles_of(job)
    rendezvous, file = Rendezvous(folder, len(roles)), folder / "request.json"
    request = agent.Request(
        job=job,
        threads=launcher.threads,
        hardware=placement.hardware,
        on_one_machine=launcher.on_one_machine,
    )
    start = shlex.split(os.environ.get(COMMAND_VARIABLE, "")) or OWN_COMMAND
    remove_abandoned(workspace.RENDEZVOUS)
    with owning(folder):
        write_atomically(file, request.model_dump_json(exclude_none=True))
        with agent.heartbeat(rendezvous, "supervisor", 0), Processes() as process:
            command = launcher.command([*start, "worker", str(file), "--agent"])
            variables = os.environ | launcher.variables
            process.start(0, command, variables, placement.lock, is_launcher=True)
            group = _RemoteGroup(launcher, process, rendezvous)
            try:
                yield Supervisor(roles, folder, group)
            finally:
                group.dismiss()


class _RemoteGroup:
    def __init__(self, launcher: Launcher, process: Processes, rendezvous: Rendezvous) -> None:
        self._name, self._task_ended = launcher.name, launcher.task_ended
        self._process, self._rendezvous = process, rendezvous
        self._heartbeats = agent.HeartbeatMonitor(rendezvous, "alive")
        self._feeds = [agent.feed_of_rank(rendezvous, r) for r in range(rendezvous.world_size)]
        self._ended: set[int] = set()
        self._said: deque[str] = deque(maxlen=TAIL_LINES)
        self._launcher_end: tuple[int, float] | None = None
        self._first_death: tuple[int, str] | None = None
        self._has_failed = False

    def events(self, seconds: float) -> Iterator[tuple[int, Message]]:
        self._hear_launcher(seconds)
        # Exits first, so that the lines read next are all that those ranks wrote.
        exits = {r: s for r, s in self._rendezvous.posted("exit").items() if r not in self._ended}
        for rank, feed in enumerate(self._feeds):
            yield from ((rank, event) for event in feed.read())
        self._ended |= exits.keys()
        if not self._has_failed and any(map(int, exits.values())):
            self._has_failed = True
            self._call_the_roll()
        self._blame_dead_agent()
        yield from ((rank, int(status)) for rank, status in exits.items())
        if lost := [rank for rank in self._heartbeats.silent() if rank not in self._ended]:
            raise Absent(lost[0], f"has given no sign of life for {agent.SILENCE_S:.0f} s")
        if self._launcher_end and len(self._ended) < self._rendezvous.world_size:
            status, when = self._launcher_end
            if time.monotonic() - when > _LAST_WORDS_S:
                said = "".join(f"\n  | {line}" for line in self._said)
                how = describe_exit(status) if status else "ended"
                raise TransientError(f"{self._name} {how} before its workers were done:{said}")

    def _call_the_roll(self) -> None:
        """A rank that fails may only have lost a peer, whose agent did not live to say so."""
        before, deadline = self._rendezvous.posted("alive"), time.monotonic() + _ROLL_CALL_S
        while True:
            now, exits = self._rendezvous.posted("alive"), self._rendezvous.posted("exit")
            silent = [r for r, beat in before.items() if now.get(r) == beat and r not in exits]
            self._blame_dead_agent()
            if not silent or self._first_death:
                return
            if time.monotonic() > deadline:
                raise Absent(min(silent), "was lost with its agent, which gives no sign of life")
            self._hear_launcher(agent.TICK_S)

    def _blame_dead_agent(self) -> None:
        """Only the first death counts, since the launcher then kills the others."""
        if self._first_death:
            rank, how = self._first_death
            # One that never started is better explained by all that the launcher said.
            if rank in self._rendezvous.posted("alive").keys() - self._rendezvous.posted("exit"):
                raise Absent(rank, f"was lost with its agent ({self._name}: {how})")

    def started(self) -> bool:
        return bool(self._heartbeats.heard)

    def any_ended(self) -> bool:
        return bool(self._ended)

    def terminate(self) -> None:
        self._rendezvous.post("stop", 0)
        if not self.started():
            self._process.terminate()

    def dismiss(self) -> None:
        """Let the launcher give back what it holds. If it will not, it is killed."""
        self._rendezvous.post("end", 0)
        for _ in range(2):
            deadline = time.monotonic() + _WINDING_UP_S
            while self._launcher_end is None and time.monotonic() < deadline:
                self._hear_launcher(agent.TICK_S)
            self._process.terminate()

    def _hear_launcher(self, seconds: float) -> None:
        for _, message in self._process.events(seconds):
            if isinstance(message, int):
                self._launcher_end = message, time.monotonic()
            else:
                events.send(events.Event("output", f"[{self._name}] {message.text}"))
                if not self._first_death and (found := self._task_ended.search(message.text)):
                    self._first_death = int(found["rank"]), found["how"]
                # The frames of a Java stack trace would push its cause out.
                if not message.text.startswith("\t"):
                    self._said.append(message.text)
