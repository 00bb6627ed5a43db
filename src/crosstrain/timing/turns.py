"""Run the timing job: keep the contenders' workers alive, and wake one at a time."""

import json
import os
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import IO, TYPE_CHECKING, Any, NoReturn

import psutil

from crosstrain import events
from crosstrain.errors import CrosstrainError
from crosstrain.launch.caches import names_a_cache
from crosstrain.launch.group import start_group
from crosstrain.launch.job import Placement
from crosstrain.launch.ranks import threads_wanted, worker_count
from crosstrain.machine.cores import busy_seconds, free_to_borrow, move_process
from crosstrain.machine.gpus import choose_device, claim_gpus
from crosstrain.machine.memory import free_device_memory_mb, free_memory_mb
from crosstrain.results.records import ORIGINAL
from crosstrain.results.timing import Timed, TimingRecord, Work, stock_name
from crosstrain.scratch import scratch_folder
from crosstrain.timing.contender import ContenderJob
from crosstrain.timing.rounds import Entry, Rounds
from crosstrain.timing.stopping import FEWEST_LAUNCHES

if TYPE_CHECKING:
    from crosstrain.timing.job import TimingJob

# Allocators hold more than they report, and a GPU's context is in no framework's count.
_HEADROOM, _CONTEXT_MB = 1.25, 700
_PROFILED_TURNS = 3


class Worker:
    """One launch of a contender, with all of its ranks, which are stopped between turns."""

    def __init__(self, job: ContenderJob, placement: Placement, stack: ExitStack) -> None:
        self._job, self._stack = job, stack
        self.scratch = stack.enter_context(scratch_folder())
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address := self.scratch / "turns.socket"))
        self._listener.listen()
        self._listener.settimeout(0.25)
        told = job.model_copy(update={"address": address})
        self._group = stack.enter_context(
            start_group(told, placement.limited_to(threads_wanted(job)))
        )
        self._ranks: dict[int, tuple[int, IO[str]]] = {}

    def wait_until_warm(self) -> dict[str, float]:
        connections: list[IO[str]] = []
        while len(connections) < worker_count(self._job):
            if self._group.launched.any_ended():
                self._fail()
            with suppress(TimeoutError):
                connection = self._stack.enter_context(self._listener.accept()[0])
                connections.append(connection.makefile("rw", buffering=1))
        for lines in connections:
            rank, pid, figures = self._answer(lines)
            self._ranks[rank] = pid, lines
        self._signal(signal.SIGSTOP)
        return figures

    def ask(self, *request: object) -> Any:
        """Return the first rank's answer. A framework's idle threads spin, unless it is stopped."""
        self._signal(signal.SIGCONT)
        with suppress(OSError):
            for _, lines in self._ranks.values():
                print(json.dumps(request), file=lines, flush=True)
        answers = {rank: self._answer(lines) for rank, (_, lines) in self._ranks.items()}
        self._signal(signal.SIGSTOP)
        return answers[0]

    def turn(self, work: Work, steps: int, lead_in: bool) -> tuple[int, float] | None:
        return self.ask("turn", work, steps, lead_in)

    def move_to(self, cores: Sequence[int]) -> None:
        for pid, _ in self._ranks.values():
            move_process(pid, cores)

    def cpu_seconds(self) -> float:
        try:
            return sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid, _ in self._ranks.values())
        except psutil.NoSuchProcess:
            self._fail()

    def _answer(self, lines: IO[str]) -> Any:
        try:
            return json.loads(lines.readline())
        except (OSError, ValueError):
            self._fail()

    def _signal(self, number: signal.Signals) -> None:
        for pid, _ in self._ranks.values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _fail(self) -> NoReturn:
        job = self._job
        try:
            self._group.wait()
        except CrosstrainError as error:
            raise CrosstrainError(f"{job.config.name}/{name_of(job)}: {error}") from None
        raise CrosstrainError(f"{job.config.name}/{name_of(job)}: the worker ended early")


def name_of(job: ContenderJob) -> str:
    if job.is_stock_twin:
        return stock_name(job.framework.name)
    return ORIGINAL if job.is_original else job.framework.name


def time_contenders(job: "TimingJob", placement: Placement) -> TimingRecord:
    on_gpus = [worker_count(each) for each in job.members if choose_device(each.config) == "gpu"]
    gpus = claim_gpus(max(on_gpus)) if on_gpus else ()
    placement = replace(placement, gpus=gpus)
    entries: dict[str, Entry] = {}
    timed: dict[str, Timed] = {}
    for each in job.members:
        try:
            entries[each.key], timed[each.key] = _try_out(each, placement)
        except CrosstrainError as error:
            if not (each.is_original or each.is_stock_twin):
                raise CrosstrainError(f"{error}\n`timing: false` leaves this stage out.") from None
            what = "the original" if each.is_original else "the stock preset"
            events.warn(f"{what} cannot be timed, and is left out: {error}")
    launcher = _Launcher(job.members, placement)
    rounds = Rounds(
        entries,
        [each for each in job.contrasts if each.keys() <= entries.keys()],
        job.options.model_copy(update={"budget": job.options.budget * job.budget_share}),
        launcher.launch,
        free_memory_mb(),
        min(map(free_device_memory_mb, gpus), default=float("inf")),
    )
    if entries:
        rounds.run()
    return TimingRecord(
        options=job.options,
        contenders=tuple(
            each.model_copy(update={"turns": tuple(rounds.turns[key])})
            for key, each in timed.items()
        ),
        together=rounds.together,
        foreign_cpu_shares=launcher.foreign_shares(),
        one_image=job.one_image,
        finished_at=datetime.now(UTC).replace(microsecond=0),
    )


def _try_out(job: ContenderJob, placement: Placement) -> tuple[Entry, Timed]:
    """A launch alone gives a fair compile time, and keeps the profiler out of the rounds."""
    compiles = job.config.experiment.execution.is_compiled or choose_device(job.config) == "gpu"
    # Empty caches cost a new process, which a step that reads no cache is spared.
    is_cold = compiles or names_a_cache(os.environ)
    placement = replace(placement, has_cold_caches=is_cold, shares_compiled=False)
    with ExitStack() as stack:
        worker = Worker(job, placement, stack)
        warm = worker.wait_until_warm()
        entry = Entry(warm["step_s"])
        worker.turn("inference", 0, False)
        usage = worker.ask("usage")
        steps = entry.steps * _PROFILED_TURNS if entry.lead_in else 1
        shares = worker.ask("profile", steps, str(worker.scratch))
    on_gpu = usage["placement"]["device"] == "gpu"
    device_memory = usage["device_memory_mb"] * _HEADROOM + _CONTEXT_MB if on_gpu else 0
    memory = usage["memory_mb"] * _HEADROOM * worker_count(job)
    return Entry(entry.step_s, memory, device_memory), Timed(
        key=job.key,
        experiment=job.config.name,
        framework=name_of(job),
        machine=usage["machine"],
        placement=usage["placement"],
        versions=usage["versions"],
        compile_s=warm["compile_s"],
        is_cold=True,
        kernel_shares=shares,
        turns=(),
    )


class _Launcher:
    def __init__(self, members: Sequence[ContenderJob], placement: Placement) -> None:
        self._members, self._placement = {each.key: each for each in members}, placement
        self._cores = set(placement.limited_to(max(map(threads_wanted, members))).cores)
        self._foreign_s: dict[int, float] = defaultdict(float)
        self._offered_s: dict[int, float] = defaultdict(float)

    @contextmanager
    def launch(self, number: int, keys: Sequence[str]) -> Iterator[dict[str, Worker]]:
        with ExitStack() as stack:
            workers = self._warm(number, keys, stack)

            def foreign_s() -> float:
                own = time.process_time() + sum(each.cpu_seconds() for each in workers.values())
                return busy_seconds(self._cores) - own

            start, before = time.perf_counter(), foreign_s()
            yield workers
            self._foreign_s[number] += foreign_s() - before
            self._offered_s[number] += (time.perf_counter() - start) * max(1, len(self._cores))

    def _warm(self, number: int, keys: Sequence[str], stack: ExitStack) -> dict[str, Worker]:
        """Only the turns must share their cores, so the warm-ups spread over any that are spare."""
        own, workers, moves = self._placement, {}, []
        cores = (*own.cores, *free_to_borrow(own.spare_cores))
        for place, key in enumerate(keys):
            job = self._members[key].model_copy(update={"predicts": number < FEWEST_LAUNCHES})
            home = own.limited_to(threads_wanted(job)).cores
            first = place % (len(cores) // len(home)) * len(home) if cores else 0
            is_away = first and worker_count(job) == 1
            workers[key] = Worker(job, replace(own, cores=cores[first:]) if is_away else own, stack)
            moves += [(workers[key], home)] if is_away else []
        for worker in workers.values():
            worker.wait_until_warm()
        for worker, home in moves:
            worker.move_to(home)
        return workers

    def foreign_shares(self) -> tuple[float, ...]:
        return tuple(max(0.0, self._foreign_s[n] / each) for n, each in self._offered_s.items())
