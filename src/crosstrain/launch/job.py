"""A job says what to do, a placement says where, and a worker's spec joins the two."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ImportString, SerializeAsAny, TypeAdapter, computed_field

from crosstrain.backends.api import ProcessGroup
from crosstrain.data.prepared import Examples, open_split, read_manifest
from crosstrain.environments.interpreter import Interpreter
from crosstrain.environments.virtual import Environment
from crosstrain.files import cache_root
from crosstrain.machine.cores import usable_cores
from crosstrain.machine.gpus import Gpu
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.results.records import Machine, Manifest, Record, WorkerPlacement
from crosstrain.study.datasets import Dataset
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.training.specs import starting_files

# Snakemake sets these for a job on the host, and the rounding of some kernels follows them.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
LONE_JOB = "job.json"
EVERY_FEATURE = "every"
"""Stands for all cached features, whose names only the job that makes them can work out."""


@dataclass(frozen=True)
class Placement:
    """The resources that a job was given, and passes on to its workers."""

    threads: int = 1
    cores: tuple[int, ...] = ()
    """Empty when the job is not pinned."""
    spare_cores: tuple[int, ...] = ()
    """Cores that it was also given, and has not claimed."""
    gpus: tuple[Gpu, ...] = ()
    """GPUs that the job already holds. Without any, its workers claim their own."""
    environment: Environment | None = None
    """Defaults to that of the job's framework."""
    variables: dict[str, str] = field(default_factory=dict)
    has_cold_caches: bool = False
    shares_compiled: bool = True
    """Whether its workers may take what others of the same invocation have compiled."""
    hardware: str | None = None
    started_at: float = field(default_factory=time.time)
    lock: int | None = None
    """Workers inherit this descriptor, so the lock is held for as long as any of them lives."""

    def limited_to(self, threads: int) -> "Placement":
        """Give one of a shared job's members what a job of its own would get."""
        granted = min(threads, self.threads)
        return replace(
            self,
            threads=granted,
            cores=(self.cores or usable_cores())[:granted],
            variables=dict.fromkeys(THREAD_VARIABLES, str(granted)),
        )


class Job(Record):
    """A piece of work, complete without the study. Each stage has a subclass."""

    stage: ClassVar[str]
    results: Path = Path()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kind(self) -> str:
        return f"{type(self).__module__}:{type(self).__name__}"

    def run(self, placement: Placement) -> list[Path]:
        """Do the work, and return the files that the job's stamp vouches for."""
        raise NotImplementedError

    def verify(self) -> None:
        """Raise if the job's results must stop the study, whether they are new or stored."""

    @property
    def worker_jobs(self) -> "tuple[WorkerJob, ...]":
        return ()

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        """The user's files that the job reads, each with its place in the study."""
        return []

    @property
    def cache_entries(self) -> list[Path]:
        """What the job needs from the cache, besides its own environment."""
        return []


def _as_its_kind(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return TypeAdapter(ImportString).validate_python(raw["kind"]).model_validate(raw)


class WorkerJob(Job):
    """A job whose workers run in a framework's environment."""

    is_sharded: ClassVar[bool] = False
    """Whether the experiment's `distribute` applies. Otherwise there is one local worker."""
    config: ExperimentConfig
    framework: Framework
    seed: int
    data: Path
    """The folder of the prepared dataset."""
    graph: Path

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.data, self.config)

    def examples(self, split: str) -> Examples:
        return open_split(self.data, split, self.manifest)

    def compute(self, worker: "WorkerSpec", rank: int) -> None:
        """Do one worker's part, in that worker's process."""
        raise NotImplementedError

    @property
    def uses_servers(self) -> bool:
        return False

    @property
    def worker_jobs(self) -> "tuple[WorkerJob, ...]":
        return (self,)

    @property
    def cache_entries(self) -> list[Path]:
        experiment = self.config.experiment
        entries = [backbone.file for backbone in pretrained_backbones(self.config.model)]
        if experiment.cache_features:
            entries.append(cache_root() / "features" / EVERY_FEATURE)
        if experiment.distribute.spark:
            entries.append(Environment.bundled("spark").folder)
        return entries


class LoneJob(Job):
    """A job with one worker, which runs the user's code and needs no experiment."""

    name: str
    """The environment's."""
    lock: Path | None = None
    python: Path | None = None

    @property
    def environment(self) -> Environment | Interpreter:
        if self.lock:
            return Environment(self.name, self.lock)
        assert self.python
        return Interpreter("numpy" if self.name == "job" else self.name, self.python)

    def compute_alone(self) -> None:
        """Do the work, in the worker's process."""
        raise NotImplementedError


class StartingJob(WorkerJob):
    """A job that reads an experiment's starting weights."""

    digests: dict[Path, str] = {}
    """The digests that the starting files had when the job was keyed."""

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [*starting_files(self.config)]


AnyJob = Annotated[SerializeAsAny[Job], BeforeValidator(_as_its_kind)]
AnyWorkerJob = Annotated[SerializeAsAny[WorkerJob], BeforeValidator(_as_its_kind)]


class SharedJob(Job):
    """A job whose members, of several frameworks, all run on its one machine."""

    members: tuple[AnyWorkerJob, ...]

    @property
    def worker_jobs(self) -> tuple[WorkerJob, ...]:
        return self.members


class WorkerSpec(Record):
    """A worker's job, with its place in the process group."""

    job: AnyWorkerJob
    machine: Machine
    placement: WorkerPlacement
    started_at: float
    """When the job began, in seconds since the epoch, so that start-up can be timed."""
    world_size: int = 1
    addresses: tuple[str, ...] = ()
    """An address for each rank, filled in at the rendezvous."""
    scratch: Path | None = None
    """A folder that all ranks see, and that is removed when they have ended."""

    def process_group(self, rank: int) -> ProcessGroup:
        return ProcessGroup(rank, self.addresses)
