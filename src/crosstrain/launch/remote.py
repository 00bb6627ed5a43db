"""The supervisor's side of a process group that Slurm or Spark starts."""

import os
import shlex
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from crosstrain import workspace
from crosstrain.bundle import OWN_COMMAND
from crosstrain.errors import TransientError
from crosstrain.files import write_atomically
from crosstrain.launch import agent
from crosstrain.launch.joblog import TAIL_LINES, JobLog
from crosstrain.launch.processes import Exit, Processes, Said
from crosstrain.launch.ranks import roles_of
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.launch.specs import WorkerRequest
from crosstrain.launch.supervisor import Absent, Supervisor, describe_exit

COMMAND_VARIABLE = "CROSSTRAIN_AGENT_COMMAND"
"""A rule whose workers run in a container sets it to the command that starts crosstrain there."""
_WINDING_UP_S = 20.0
# A launcher can end before a shared file system shows the last thing that its agents wrote.
_LAST_WORDS_S = 2.0


@dataclass(frozen=True)
class Launcher:
    name: str
    command: Callable[[list[str]], list[str]]
    """It runs the given command once for each rank, with `--rank=N` added."""
    threads: int
    variables: dict[str, str] = field(default_factory=dict)
    on_one_machine: bool = False


def run_remotely(launcher: Launcher, request: WorkerRequest, log: JobLog, lock: int | None) -> None:
    roles = roles_of(request.job)
    # In the working directory, which every machine must see in any case.
    rendezvous = Rendezvous((workspace.RENDEZVOUS / uuid.uuid4().hex[:12]).absolute(), len(roles))
    file = rendezvous.folder / "request.json"
    start = shlex.split(os.environ.get(COMMAND_VARIABLE, "")) or OWN_COMMAND
    try:
        write_atomically(file, request.model_dump_json(exclude_none=True))
        with agent.Heartbeat(rendezvous, "supervisor", 0), Processes() as process:
            command = launcher.command([*start, "worker", str(file), "--agent"])
            process.start(0, command, os.environ | launcher.variables, lock, is_launcher=True)
            group = _RemoteGroup(launcher.name, process, rendezvous, log)
            try:
                Supervisor(roles, rendezvous, log).follow(group)
            finally:
                group.dismiss()
    finally:
        shutil.rmtree(rendezvous.folder, ignore_errors=True)


class _RemoteGroup:
    def __init__(self, name: str, process: Processes, rendezvous: Rendezvous, log: JobLog) -> None:
        self._name, self._process, self._rendezvous, self._log = name, process, rendezvous, log
        self._heartbeats = agent.Listener(rendezvous, "alive")
        self._feeds = [agent.feed_of_rank(rendezvous, r) for r in range(rendezvous.world_size)]
        self._ended: set[int] = set()
        self._said: deque[str] = deque(maxlen=TAIL_LINES)
        self._launcher_end: tuple[int, float] | None = None

    def events(self, seconds: float) -> Iterator[Said | Exit]:
        self._hear_launcher(seconds)
        # Exits first, so that the lines read next are all that those ranks wrote.
        exits = {r: s for r, s in self._rendezvous.posted("exit").items() if r not in self._ended}
        for rank, feed in enumerate(self._feeds):
            yield from (Said(rank, event) for event in feed.read())
        self._ended |= exits.keys()
        yield from (Exit(rank, int(status)) for rank, status in exits.items())
        if lost := [rank for rank in self._heartbeats.silent() if rank not in self._ended]:
            raise Absent(lost[0], f"has given no sign of life for {agent.SILENCE_S:.0f} s")
        if self._launcher_end and len(self._ended) < self._rendezvous.world_size:
            status, when = self._launcher_end
            if time.monotonic() - when > _LAST_WORDS_S:
                said = "".join(f"\n  | {line}" for line in self._said)
                how = describe_exit(status) if status else "ended"
                raise TransientError(f"{self._name} {how} before its workers were done:{said}")

    def started(self) -> bool:
        return bool(self._heartbeats.heard)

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
        for news in self._process.events(seconds):
            if isinstance(news, Exit):
                self._launcher_end = news.status, time.monotonic()
            else:
                self._log.line(f"[{self._name}] {news.event.text}")
                # The frames of a Java stack trace would push its cause out.
                if not news.event.text.startswith("\t"):
                    self._said.append(news.event.text)
