"""What all jobs share, and where a worker process finds itself."""

import importlib
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from crosstrain.backends import start_backend
from crosstrain.backends.api import Network, NetworkSpec, ProcessGroup, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import read_manifest
from crosstrain.graph.graph import Graph
from crosstrain.models.weights import read_weights
from crosstrain.results.records import Machine, Record, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.training.specs import network_spec


class Job(Record):
    """It is complete, with no need of the study. Its stage's module has its type and its `run`."""

    stage: str


def module_of(stage: str) -> str:
    in_timing = {"timing": "job", "contender": "contender", "health": "health", "stress": "stress"}
    return f"timing.{in_timing[stage]}" if stage in in_timing else f"stages.{stage}"


def load_stage(stage: str) -> ModuleType:
    return importlib.import_module(f"crosstrain.{module_of(stage)}")


def _as_its_type(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return getattr(load_stage(raw["stage"]), f"{raw['stage'].title()}Job").model_validate(raw)


class WorkerJob(Job):
    """It runs in a framework's environment, as `run(job, worker, rank)` in each worker."""

    config: ExperimentConfig
    framework: Framework
    seed: int
    data: Path
    """This folder holds the prepared dataset."""
    graph: Path
    digests: dict[Path, str] = {}
    """The starting files had these digests when the job was keyed."""


class InferenceJob(WorkerJob):
    weights: Path
    output: Path

    def restore(self, worker: "WorkerSpec", rank: int) -> tuple[NetworkSpec, Backend, Network]:
        """Build a network with the saved weights, ready to predict."""
        graph, manifest = Graph.read(self.graph), read_manifest(self.data)
        weights = read_weights(self.weights, graph.parameters.values())
        spec = replace(network_spec(self.config, manifest, graph, worker.placement), groups=())
        backend = start_backend(self.framework.backend, spec, worker.process_group(rank))
        network = build_network(backend, spec)
        network.write_state(State(weights))
        return spec, backend, network


AnyJob = Annotated[SerializeAsAny[Job], BeforeValidator(_as_its_type)]
AnyWorkerJob = Annotated[SerializeAsAny[WorkerJob], BeforeValidator(_as_its_type)]


class SharedJob(Job):
    """Its members may need different frameworks, and their workers all run on its one machine."""

    members: tuple[AnyWorkerJob, ...]


def members_of(job: Job) -> tuple[WorkerJob, ...]:
    if isinstance(job, SharedJob):
        return job.members
    return (job,) if isinstance(job, WorkerJob) else ()


class WorkerSpec(Record):
    job: AnyWorkerJob
    machine: Machine
    placement: WorkerPlacement
    started_at: float
    """The job began then, in seconds since the epoch, so that start-up can be timed."""
    world_size: int = 1
    """The process group has this many ranks."""
    addresses: tuple[str, ...] = ()
    """Each rank has one, which is filled in at the rendezvous."""
    scratch: Path | None = None
    """All ranks see this folder, which is removed when they have ended."""

    def process_group(self, rank: int) -> ProcessGroup:
        return ProcessGroup(rank, self.addresses)
