"""How far each job and the whole study have come, and how long the rest should take."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from crosstrain.events import Event
from crosstrain.launch.job import WorkerJob
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.timing.job import TimingJob

# These seconds stand in until one such job has been seen to end. Training has no typical length.
_TYPICAL_S = {"environment": 30, "importing": 30, "probe": 8, "parity": 8, "audit": 8, "health": 60}
_OTHERS_S = 2


@dataclass
class Running:
    planned: PlannedJob
    started_at: float | None = None
    """None while the job waits in a scheduler's queue."""
    status: str = ""
    last_status: str = ""
    """The last status that was meant for a log, such as an epoch's scores."""
    done: int = 0
    total: int = 0
    _first: tuple[float, int] = (0.0, 0)

    def hear(self, event: Event, now: float) -> None:
        self.started_at = now if self.started_at is None else self.started_at
        if event.kind == "status":
            self.last_status = event.text
        if event.kind == "progress":
            if event.total != self.total:
                self._first = now, event.done
            self.done, self.total = event.done, event.total
        if event.kind == "progress" or (event.kind == "status" and not self.total):
            self.status = event.text

    def seconds_left(self, now: float) -> float | None:
        """Go by the pace since its first progress, which leaves out its start and a checkpoint."""
        since, done = self._first
        if self.done <= done:
            return None
        return (now - since) * (self.total - self.done) / (self.done - done)


class StudyProgress:
    def __init__(
        self, jobs: Iterable[PlannedJob], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock, self.started_at = clock, clock()
        self.waiting = dict.fromkeys(jobs)
        self.running: dict[PlannedJob, Running] = {}
        self.runs, self.runs_done = sum(each.stage == "train" for each in self.waiting), 0
        self._took: dict[tuple[str, ...], list[float]] = defaultdict(list)

    def start(self, planned: PlannedJob, *, is_queued: bool) -> None:
        self.waiting.pop(planned, None)
        self.running[planned] = Running(planned, None if is_queued else self.clock())

    def finish(self, planned: PlannedJob) -> None:
        started_at = self.running.pop(planned).started_at
        self.runs_done += planned.stage == "train"
        if started_at is not None:
            for kind in _kinds(planned):
                self._took[kind].append(self.clock() - started_at)

    def give_up(self, planned: PlannedJob) -> None:
        """Leave out all that waits for this job."""
        lost = {planned}
        while blocked := [each for each in self.waiting if not lost.isdisjoint(each.needs)]:
            lost.update(blocked)
            for each in blocked:
                del self.waiting[each]

    def seconds_left(self) -> float | None:
        """Estimate the time left: None until some run has shown how long training takes."""
        now, lengths = self.clock(), {k: fmean(each) for k, each in self._took.items()}
        current: list[float | None] = []
        started = [each for each in self.running.values() if each.started_at is not None]
        for each in started:
            elapsed = now - (each.started_at or 0)
            if (left := each.seconds_left(now)) is not None:
                for kind in _kinds(each.planned):
                    lengths.setdefault(kind, elapsed + left)
            elif (length := _length(each.planned, lengths)) is not None:
                left = max(0.0, length - elapsed)
            current.append(left)
        queued = (each.planned for each in self.running.values() if each.started_at is None)
        later = {each: _length(each, lengths) for each in (*queued, *self.waiting)}
        if None in (*current, *later.values()):
            return None
        # Timing and the report wait for all else, and the rest share the cores as they do now.
        alone = sum(s or 0 for each, s in later.items() if each.stage in ("timing", "report"))
        shared = sum(filter(None, (*current, *later.values()))) - alone
        return alone + max([shared / max(1, len(started)), *filter(None, current)])


def _kinds(planned: PlannedJob) -> list[tuple[str, ...]]:
    """List what a job's length is like, the likest first."""
    job = planned.spec.job
    if not isinstance(job, WorkerJob):
        return [(job.stage,)]
    experiment = (job.stage, job.config.name)
    return [(*experiment, job.framework.name), experiment, (job.stage,)]


def _length(planned: PlannedJob, known: dict[tuple[str, ...], float]) -> float | None:
    if seen := [known[kind] for kind in _kinds(planned) if kind in known]:
        return seen[0]
    if isinstance(job := planned.spec.job, TimingJob):
        return job.options.budget / 2
    return None if planned.stage == "train" else _TYPICAL_S.get(planned.stage, _OTHERS_S)
