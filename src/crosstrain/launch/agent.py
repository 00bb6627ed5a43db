"""Slurm or Spark starts an agent for each rank. It runs the worker, and reports by the rendezvous.

So a launcher has only to start one command on each machine, and need carry no log and no signal.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crosstrain import events
from crosstrain.errors import TRANSIENT_STATUS, CrosstrainError
from crosstrain.launch.firewall import peers
from crosstrain.launch.firewall.gate import install_gate
from crosstrain.launch.job import AnyWorkerJob, Placement, WorkerSpec
from crosstrain.launch.processes import Processes, on_stop_signals
from crosstrain.launch.ranks import roles_of
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.launch.specs import assign, worker_arguments, worker_command, worker_variables
from crosstrain.machine.gpus import Gpu
from crosstrain.results.records import Record

SILENCE_S = 60.0
"""An agent and its supervisor each give the other up after this long without a sign of life."""
TICK_S = 0.25
_BEAT_S = 1.0


class Request(Record):
    """What is settled before it is known which machines do the work."""

    job: AnyWorkerJob
    threads: int
    hardware: str | None = None
    on_one_machine: bool = True


@contextmanager
def heartbeat(rendezvous: Rendezvous, kind: str, rank: int) -> Iterator[None]:
    """Post signs of life during the block: counts and not times, since machines' clocks differ."""
    ended = threading.Event()

    def beat() -> None:
        count = 0
        while rendezvous.folder.exists():
            with suppress(CrosstrainError, OSError):
                rendezvous.post(kind, rank, str(count := count + 1))
            if ended.wait(_BEAT_S):
                return

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class HeartbeatMonitor:
    def __init__(self, rendezvous: Rendezvous, kind: str) -> None:
        self._rendezvous, self._kind = rendezvous, kind
        self.heard: dict[int, tuple[str, float]] = {}

    def silent(self) -> list[int]:
        """Return the ranks that were heard once, but not lately."""
        now = time.monotonic()
        for rank, count in self._rendezvous.posted(self._kind).items():
            if rank not in self.heard or self.heard[rank][0] != count:
                self.heard[rank] = count, now
        return [rank for rank, (_, when) in self.heard.items() if now - when > SILENCE_S]


def feed_of_rank(rendezvous: Rendezvous, rank: int) -> events.Feed:
    return events.Feed(rendezvous.folder / f"log.{rank}")


class _Dismissed(Exception):
    """The supervisor has ended the job, or is gone."""


def run_agent(file: Path, rank: int) -> None:
    request = Request.model_validate_json(file.read_bytes())
    rendezvous = Rendezvous(file.parent, len(roles_of(request.job)))
    with (
        suppress(_Dismissed),
        heartbeat(rendezvous, "alive", rank),
        events.sent_to(feed_of_rank(rendezvous, rank).write),
    ):
        try:
            status = _Agent(request, rendezvous, rank).run()
        except (CrosstrainError, OSError) as error:
            events.error(f"on {socket.gethostname()}: {error}")
            status = TRANSIENT_STATUS if isinstance(error, OSError) else 1
        rendezvous.post("exit", rank, str(status))


class _Agent:
    def __init__(self, request: Request, rendezvous: Rendezvous, rank: int) -> None:
        self._request, self._rendezvous, self._rank = request, rendezvous, rank
        self._supervisor = HeartbeatMonitor(rendezvous, "supervisor")

    def run(self) -> int:
        spec, gpu = self._assign()
        command = worker_command(spec, worker_arguments(spec, self._rank))
        host = socket.gethostname()
        if not self._request.on_one_machine:
            command += [f"--host={host}", *self._set_up_firewall()]
        events.send(events.Event("output", f"on {host}"))
        with Processes() as worker, on_stop_signals(worker.terminate):
            worker.start(self._rank, command, worker_variables(spec, gpu))
            told_to_stop, due = False, 0.0
            while True:
                for _, message in worker.events(TICK_S):
                    if isinstance(message, int):
                        return message
                    events.send(message)
                if time.monotonic() > due:
                    due = time.monotonic() + TICK_S
                    self._check_supervisor()
                    if not told_to_stop and (told_to_stop := bool(self._rendezvous.posted("stop"))):
                        worker.terminate()

    def _set_up_firewall(self) -> list[str]:
        """Return the worker's firewall options. No rank listens before all have arrived."""
        peers.announce_machine(self._rendezvous, self._rank)
        if peers.trusts_everyone():
            return []
        is_gated = install_gate(lambda: peers.announced_networks(self._rendezvous))
        return [] if is_gated else ["--watch-ports"]

    def _assign(self) -> tuple[WorkerSpec, Gpu | None]:
        """The first worker's machine is the run's, so a coordinator records that one's."""
        roles = roles_of(self._request.job)
        first = next(rank for rank, role in enumerate(roles) if role.worker == 0)
        own, gpus = None, tuple[Gpu, ...]()
        if roles[self._rank].worker is not None:
            request, folder = self._request, self._rendezvous.folder
            placement = Placement(hardware=request.hardware)
            own, gpus = assign(request.job, placement, request.threads, 1, folder)
        if own and self._rank == first:
            self._rendezvous.post("first", first, own.model_dump_json(exclude_none=True))
        while not (posted := self._rendezvous.posted("first")):
            self._check_supervisor()
            time.sleep(TICK_S)
        theirs = WorkerSpec.model_validate_json(posted[first])
        if own and own.placement.device != theirs.placement.device:
            raise CrosstrainError(
                f"{own.job.config.place}.execution.device: auto means {own.placement.device} "
                f"here, but {theirs.placement.device} for worker 0; set it to cpu or gpu"
            )
        return own or theirs, gpus[0] if gpus else None

    def _check_supervisor(self) -> None:
        gone = self._supervisor.silent() or not self._rendezvous.folder.exists()
        if gone or self._rendezvous.posted("end"):
            raise _Dismissed
