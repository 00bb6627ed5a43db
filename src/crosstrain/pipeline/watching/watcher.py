"""Hear from Snakemake which jobs start and end, and from each job's feed how far it is."""

import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from crosstrain import workspace
from crosstrain.events import Event, Feed
from crosstrain.files import remove
from crosstrain.launch.joblog import feed_of
from crosstrain.pipeline.engine.workflow import EngineJob
from crosstrain.pipeline.failures import Failure, collect, describe
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.watching.progress import StudyProgress
from crosstrain.pipeline.watching.stopping import Stop
from crosstrain.pipeline.watching.views import PlainView, open_view

_TICK_S = 0.5


class Watcher:
    def __init__(self, jobs: Mapping[Path, PlannedJob], *, shows_progress: bool) -> None:
        """`jobs` are those that will run, by their stamps."""
        self._jobs, self._progress = jobs, StudyProgress(jobs.values())
        self._feeds: dict[PlannedJob, Feed] = {}
        self._failures: dict[PlannedJob, Failure] = {}
        self._lock, self._stop, self._ended = threading.RLock(), Stop(), threading.Event()
        self._view: PlainView | None = None
        remove(workspace.FAILURES)
        remove(workspace.FEEDS)
        # Without a feed, a job prints for itself.
        if shows_progress:
            workspace.FEEDS.mkdir()
            self._view = open_view(self._progress)
            threading.Thread(target=self._tick, daemon=True).start()

    def started(self, job: EngineJob) -> None:
        # No sooner, since Snakemake's scheduler sets its own handler as it starts.
        self._stop.listen()
        with self._lock:
            self._progress.start(self._jobs[job.stamp], is_queued=not job.is_local)

    def finished(self, job: EngineJob) -> None:
        # Neither a closed terminal nor a full disk may stop the study.
        with self._lock, suppress(OSError):
            if running := self._progress.running.get(planned := self._jobs[job.stamp]):
                self._read_feed(planned)
                self._progress.finish(planned)
                self._failures.pop(planned, None)
                if self._view:
                    self._view.finished(running)

    def failed(self, job: EngineJob, message: str, logs: list[Path]) -> None:
        with self._lock, suppress(OSError):
            if (planned := self._jobs[job.stamp]) in self._progress.running:
                self._read_feed(planned)
                del self._progress.running[planned]
            if self._stop.asked_at is not None:
                return
            failure = collect(planned.spec.label, planned.job_file, message, [job.log, *logs])
            self._failures[planned], (attempt, retries) = failure, job.attempts
            if attempt <= retries and not failure.is_final:
                again = f"trying again ({attempt} of {retries}): {failure.text}"
                self._say(failure.job, Event("warning", again))
                return
            job.give_up()
            self._progress.give_up(planned)
            if any(each.stage == "train" for each in self._progress.waiting):
                self._say(failure.job, Event("warning", "failed; the cause follows at the end"))

    def conclude(self) -> None:
        """Take the view down, and say what went wrong."""
        self._stop.wait()
        self._ended.set()
        with self._lock:
            view, self._view = self._view, None
        if view:
            view.close()
        remove(workspace.FEEDS)
        lines = list(describe(self._failures.values()))
        if self._stop.asked_at is not None:
            notes = sorted(workspace.FAILURES.glob("*.json"))
            ends = (Failure.model_validate_json(each.read_bytes()) for each in notes)
            saved = [f"{each.job}: {each.cause}" for each in ends if each.is_stop]
            lines += saved or ["Stopped. The same command goes on from here."]
        for line in lines:
            print(line, file=sys.stderr)

    def _tick(self) -> None:
        while not self._ended.wait(_TICK_S):
            with self._lock, suppress(OSError):
                for planned in self._progress.running:
                    self._read_feed(planned)
                if self._view:
                    self._view.refresh(is_stopping=self._stop.asked_at is not None)

    def _read_feed(self, planned: PlannedJob) -> None:
        feed = self._feeds.setdefault(planned, Feed(feed_of(planned.job_file)))
        for event in feed.read():
            self._progress.running[planned].hear(event, self._progress.clock())
            if event.kind in ("note", "warning"):
                self._say(planned.spec.title, event)

    def _say(self, title: str, event: Event) -> None:
        view = self._view or PlainView(self._progress)
        view.say(f"{title}: {event}", "yellow" if event.kind == "warning" else "")
