"""Hear from Snakemake which jobs start and end, and from each job's feed how far it is."""

import logging
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from crosstrain import workspace
from crosstrain.events import Event, Feed
from crosstrain.files import remove
from crosstrain.launch.joblog import feed_of
from crosstrain.pipeline.failures import Failure, collect, describe
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.rules import Stage
from crosstrain.pipeline.watching.messages import LOGGER, event_of
from crosstrain.pipeline.watching.progress import StudyProgress
from crosstrain.pipeline.watching.stopping import Stop
from crosstrain.pipeline.watching.views import PlainView, open_view

_TICK_S = 0.5


class Watcher(logging.Handler):
    """Its lock, which `logging` holds for each message, guards the progress and the view too."""

    def __init__(self, workflow: Any, plan: Plan) -> None:
        super().__init__()
        self._workflow, self._plan, self._home = workflow, plan, Path.cwd()
        self._jobs: dict[int, tuple[Any, PlannedJob]] = {}
        self._feeds: dict[PlannedJob, Feed] = {}
        self._failures: dict[PlannedJob, Failure] = {}
        self._progress = StudyProgress([])
        self._view: PlainView | None = None
        self._stop, self._ended = Stop(), threading.Event()
        remove(workspace.FAILURES)
        remove(workspace.FEEDS)
        LOGGER.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        event, fields = event_of(record), vars(record)
        if event == "run_info" and not self._jobs:
            self._begin()
        elif found := self._jobs.get(fields.get("jobid", fields.get("job_id", -1))):
            job, planned = found
            # Neither a closed terminal nor a full disk may stop the study.
            with suppress(OSError):
                if event == "job_info":
                    self._progress.start(planned, is_queued=not job.is_local)
                elif event == "job_finished" and planned in self._progress.running:
                    self._finish(planned)
                elif event == "job_error":
                    self._fail(job, planned, fields["rule_msg"] or "", fields["log"])

    def _begin(self) -> None:
        for job in self._workflow.dag.needrun_jobs():
            if job.rule.name in self._plan.patterns:
                planned = Stage(self._plan, job.rule.name).planned(job.wildcards)
                self._jobs[job.jobid] = job, planned
        self._progress = StudyProgress(planned for _, planned in self._jobs.values())
        self._stop.listen()
        settings = self._workflow.output_settings
        # Without a feed, a job prints for itself.
        if (
            not (settings.verbose or self._workflow.touch)
            and self._workflow.scheduler.print_progress
        ):
            workspace.FEEDS.mkdir()
            self._view = open_view(self._progress)
            threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while not self._ended.wait(_TICK_S):
            assert self.lock
            with self.lock, suppress(OSError):
                for planned in self._progress.running:
                    self._read_feed(planned)
                if self._view:
                    self._view.refresh(is_stopping=self._stop.asked_at is not None)

    def _read_feed(self, planned: PlannedJob) -> None:
        feed = self._feeds.setdefault(planned, Feed(self._home / feed_of(planned.job_file)))
        for event in feed.read():
            self._progress.running[planned].hear(event, self._progress.clock())
            if event.kind in ("note", "warning"):
                self._say(planned.spec.title, event)

    def _say(self, title: str, event: Event) -> None:
        view = self._view or PlainView(self._progress)
        view.say(f"{title}: {event}", "yellow" if event.kind == "warning" else "")

    def _finish(self, planned: PlannedJob) -> None:
        self._read_feed(planned)
        running = self._progress.running[planned]
        self._progress.finish(planned)
        self._failures.pop(planned, None)
        if self._view:
            self._view.finished(running)

    def _fail(self, job: Any, planned: PlannedJob, message: str, logs: list[str]) -> None:
        if planned in self._progress.running:
            self._read_feed(planned)
            del self._progress.running[planned]
        if self._stop.asked_at is not None:
            return
        paths = [Path(str(job.log[0])), *map(Path, filter(None, logs[1:]))]
        self._failures[planned] = failure = collect(
            planned.spec.label, planned.job_file, message, paths
        )
        if failure.is_final:
            # Snakemake asks nothing before it tries again, but stops at its last attempt.
            job.attempt = job.restart_times + 1
        if job.attempt <= job.restart_times:
            again = f"trying again ({job.attempt} of {job.restart_times})"
            self._say(failure.job, Event("warning", f"{again}: {failure.text}"))
            return
        self._progress.give_up(planned)
        if any(each.stage == "train" for each in self._progress.waiting):
            self._say(failure.job, Event("warning", "failed; the cause follows at the end"))

    def conclude(self) -> None:
        """Take the view down, and say what went wrong."""
        self._stop.wait()
        self._ended.set()
        assert self.lock
        with self.lock:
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
