"""Snakemake's log records: its jobs' events for the progress display, and the rest for the user.

A logger plugin would get the same events, but on a queue, too late to keep a job from a retry.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from crosstrain.pipeline.engine.workflow import EngineJob
from crosstrain.streams import write_whole_lines

_LOGGER = logging.getLogger("snakemake.logging")
# Each only repeats that a job has failed, which the job or its scheduler has explained.
_ECHOES = re.compile(
    r"\s*(RuleException:\s+CalledProcessError|Exiting because a job execution failed"
    r"|WorkflowError:\s+At least one job did not complete)"
)
_ASIDES = (
    "Assuming unrestricted shared filesystem",
    # If Slurm needs an account, it refuses the job and says so.
    *("No SLURM account given", "No account was given", "Unable to guess SLURM account"),
)


class Listener(Protocol):
    def started(self, job: EngineJob) -> None: ...

    def finished(self, job: EngineJob) -> None: ...

    def failed(self, job: EngineJob, message: str, logs: list[Path]) -> None:
        """`message` and `logs` are the executor's."""


def listen(jobs: Iterable[EngineJob], listener: Listener) -> None:
    _LOGGER.addHandler(_Events(jobs, listener))


def quieten(*, is_verbose: bool, is_dry: bool) -> None:
    write_whole_lines()
    for handler in _LOGGER.handlers:
        if is_verbose:
            for each in handler.filters:
                vars(each)["quiet"] = set()
        elif handler.name == "DefaultStreamHandler":
            # First, since a filter that refuses a message keeps it from the later ones.
            handler.filters.insert(0, _Quiet(is_dry=is_dry))


def _event_of(record: logging.LogRecord) -> str | None:
    return getattr(getattr(record, "event", None), "value", None)


class _Events(logging.Handler):
    def __init__(self, jobs: Iterable[EngineJob], listener: Listener) -> None:
        super().__init__()
        self._jobs, self._listener = {job.number: job for job in jobs}, listener

    def emit(self, record: logging.LogRecord) -> None:
        event, fields = _event_of(record), vars(record)
        if job := self._jobs.get(fields.get("jobid", fields.get("job_id", -1))):
            if event == "job_info":
                self._listener.started(job)
            elif event == "job_finished":
                self._listener.finished(job)
            elif event == "job_error":
                logs = list(map(Path, filter(None, fields["log"][1:])))
                self._listener.failed(job, fields["rule_msg"] or "", logs)


class _Quiet(logging.Filter):
    def __init__(self, *, is_dry: bool) -> None:
        self._is_dry, self._executes = is_dry, False

    def filter(self, record: logging.LogRecord) -> bool:
        event, text = _event_of(record), str(record.msg)
        # Commands such as --summary execute nothing, and their answer is a message too.
        self._executes |= event == "workflow_started"
        if text.startswith(_ASIDES):
            return False
        if not self._executes or event == "shellcmd" or text.startswith("Nothing to be done"):
            return True
        if event == "job_error" or _ECHOES.match(text):
            return False
        return self._is_dry or record.levelno > logging.INFO
