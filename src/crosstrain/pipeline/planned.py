"""A planned job: its wildcards, its keys, and the jobs that it needs."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from crosstrain import workspace
from crosstrain.environments.virtual import Environment
from crosstrain.files import write_atomically
from crosstrain.launch.job import AnyJob, Job, LoneJob, WorkerJob
from crosstrain.pipeline.keys import Inputs
from crosstrain.pipeline.upstream import Upstream
from crosstrain.results.records import Record, Software
from crosstrain.stages.environment import EnvironmentJob


class RunInputs(Record):
    """All that is needed to make a run's keys again, once the jobs before it have run."""

    inputs: Inputs
    upstream: tuple[Upstream, ...]
    imported: Path | None = None
    """The record of the import that the run's model comes from."""
    called: Path | None = None
    """The record of the run's data, if the user's own code prepares that."""
    version: str
    software: Software


class JobSpec(Record):
    """The file that a rule gives to `crosstrain stage`: a job, with its stamp and its keys."""

    job: AnyJob
    title: str
    stamp: Path
    key: str = ""
    content: str = ""
    """The content key, as far as the plan knows it."""
    unsettled: RunInputs | None = None
    """Set where the job starts from files that other jobs write."""
    study_file: Path
    modules: tuple[str, ...] = ()
    code: str | None = None
    """The digest that `modules` had when the job was planned."""
    hardware: str | None = None

    @property
    def label(self) -> str:
        """Unlike the title, the label tells the jobs of one run apart."""
        is_run = self.job.stage in ("train", "evaluate", "audit")
        return f"{self.job.stage} {self.title}" if is_run else self.title

    @property
    def is_of_own_code(self) -> bool:
        return bool(self.unsettled and (self.unsettled.imported or self.unsettled.called))


@dataclass(eq=False)
class PlannedJob:
    spec: JobSpec
    rule: str
    wildcards: dict[str, str]
    environment: Environment
    """The one that holds what the job, or its workers, import."""
    needs: list["PlannedJob"]
    """The jobs that must be done before this one starts."""
    reads: list["PlannedJob"]
    """The jobs of `needs` whose rerun outdates this job, even under the same key."""
    judge: Callable[["PlannedJob"], bool]
    member_environments: tuple[Environment | None, ...] = ()
    """A shared job has one for each member, or None for a user's own interpreter."""
    turn: int = 0
    """Jobs with a lower turn go first."""

    @property
    def stage(self) -> str:
        return self.spec.job.stage

    @property
    def is_pending(self) -> bool:
        return self.judge(self)

    @property
    def runs_own_code(self) -> bool:
        return self.stage == "importing" or isinstance(self.spec.job, LoneJob)

    @property
    def awaits_own_code(self) -> bool:
        """Until the user's code has run, nothing can tell whether this job has work to do."""
        return any(each.is_pending for each in self.reads if each.runs_own_code)

    @cached_property
    def job_file(self) -> Path:
        """Named by its content, so that a dry run cannot change what a queued job will read."""
        text = self.spec.model_dump_json(exclude_none=True, indent=1)
        path = (
            workspace.JOBS / f"{self.stage}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        )
        if not path.exists():
            write_atomically(path, text, durable=False)
        return path


def uses_interpreter(job: Job) -> bool:
    """Say whether the job runs in the user's own interpreter, and so on the host."""
    if isinstance(job, LoneJob):
        return job.python is not None
    return isinstance(job, WorkerJob) and job.framework.python is not None


def environments_of(planned: Iterable[PlannedJob]) -> list[Environment]:
    """List the environments that these jobs build."""
    jobs = (each.spec.job for each in planned)
    return [job.environment for job in jobs if isinstance(job, EnvironmentJob)]


def with_needs(jobs: Iterable[PlannedJob]) -> set[PlannedJob]:
    """Collect the pending ones of these jobs, and all the pending jobs that they wait for."""
    found, waiting = set(), list(jobs)
    while waiting:
        if (planned := waiting.pop()) not in found and planned.is_pending:
            found.add(planned)
            waiting += planned.needs
    return found
