"""What all jobs share, and where a worker process finds itself."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from crosstrain.backends.api import ProcessGroup
from crosstrain.results.records import Machine, Placement, Record
from crosstrain.study.schema import Framework, Setup


class Job(Record):
    """It is complete, with no need of the study. Its stage's module has its type and its `run`."""

    stage: str


def load_stage(stage: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{stage}")


def _as_its_type(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return getattr(load_stage(raw["stage"]), f"{raw['stage'].title()}Job").model_validate(raw)


class WorkerJob(Job):
    """It runs in a framework's environment, as `run(job, worker_spec, rank)` in each worker."""

    setup: Setup
    framework: Framework
    seed: int
    data: Path
    """The prepared dataset."""
    digests: dict[Path, str] = {}
    """What the starting files held when the job was keyed."""


AnyJob = Annotated[SerializeAsAny[Job], BeforeValidator(_as_its_type)]
AnyWorkerJob = Annotated[SerializeAsAny[WorkerJob], BeforeValidator(_as_its_type)]


class WorkerSpec(Record):
    job: AnyWorkerJob
    machine: Machine
    placement: Placement
    started_at: float
    """When the job began, in seconds since the epoch, so that start-up can be timed."""
    members: int = 1
    """The processes of the team."""
    addresses: tuple[str, ...] = ()
    """One for each member, filled in when they have met."""
    scratch: Path | None = None
    """A folder that all members see, and that is removed when they have ended."""

    def process_group(self, rank: int) -> ProcessGroup:
        return ProcessGroup(rank, self.addresses)
