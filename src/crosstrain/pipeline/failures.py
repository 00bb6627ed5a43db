"""Why a job failed, whether another attempt can help, and how the user is told."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from crosstrain import workspace
from crosstrain.launch.joblog import TAIL_LINES
from crosstrain.results.records import Record
from crosstrain.training.loop import STOPPED
from crosstrain.wording import listed

MOST_CAUSES = 5
_SBATCH = re.compile(r"SLURM sbatch failed\. The error message was '(.*)'\.\n +sbatch call", re.S)
_REFUSAL = re.compile(r"\w+ refused the job|Job submission failed|.*(InvalidImageName|forbidden)")
_BUSY = re.compile(r"(?i)timed out|unable to contact|temporarily|MaxSubmit|exceeded quota|too many")
_STATUS = re.compile(r"SLURM-job '(\S+)' failed.*?status is: '(\w+)'\.(?: Reasons?: (.*))?", re.S)
# Snakemake prints these on a node before the workflow can quieten it.
_PREAMBLE = re.compile(r"Using (workflow specific )?profile|host: |$")


class Failure(Record):
    """The note that a failed job leaves for Snakemake, which may be on another machine."""

    job: str
    cause: str = ""
    """Empty when the job was ended before it could say."""
    is_final: bool = False
    log: Path | None = None
    scheduler: str = ""
    """All that the scheduler and the container engine said."""

    @property
    def is_stop(self) -> bool:
        return self.cause.startswith(STOPPED)

    @property
    def text(self) -> str:
        # A job that the scheduler ended knows only that it was asked to stop.
        parts = (self.scheduler, self.cause) if self.is_stop else (self.cause, self.scheduler)
        return "\n".join(filter(None, parts)) or "the job was ended before it could say why"


def note_of(job_file: Path) -> Path:
    return workspace.FAILURES / job_file.name


def collect(job: str, job_file: Path, message: str, logs: list[Path]) -> Failure:
    """Join a job's own note with its executor's `message`, and the logs that follow its own."""
    found = Failure(job=job, log=next(filter(Path.exists, logs[:1]), None))
    with suppress(OSError):
        found = Failure.model_validate_json(note_of(job_file).read_bytes())
        note_of(job_file).unlink()
    is_final = found.is_final
    if refusal := _SBATCH.match(message):
        message = f"Slurm refused the job: {refusal[1]}"
    if _REFUSAL.match(message):
        is_final = not _BUSY.search(message)
    elif status := _STATUS.match(message):
        number, state, reason = status.groups()
        is_news = state != "FAILED" or not found.cause
        message = f"Slurm's job {number} ended as {state}. {reason or ''}" if is_news else ""
    said = [message.strip(), *(f"  | {line}" for log in logs[1:] for line in _end_of(log))]
    scheduler = "\n".join(filter(None, said))
    return found.model_copy(update={"scheduler": scheduler, "is_final": is_final})


def _end_of(log: Path) -> list[str]:
    with suppress(OSError):
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        return [line for line in lines if not _PREAMBLE.match(line)][-TAIL_LINES:]
    return []


def describe(failures: Iterable[Failure]) -> Iterator[str]:
    """Give each cause once, with the jobs that it stopped."""
    alike = defaultdict(list)
    for failure in failures:
        # Slurm's numbers and times differ from job to job, and the cause does not.
        alike[failure.cause, re.sub(r"\d+", "", failure.scheduler)].append(failure)
    for first, *others in list(alike.values())[:MOST_CAUSES]:
        yield f"error: {first.text}"
        jobs = listed(each.job for each in (first, *others))
        yield f"Failed: {jobs}. Log: {first.log}" if first.log else f"Failed: {jobs}."
    for first, *_ in list(alike.values())[MOST_CAUSES:]:
        yield f"error: {first.job}: {first.text.splitlines()[0]} (log: {first.log})"
