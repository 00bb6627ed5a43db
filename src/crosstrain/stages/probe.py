"""Record what an experiment's first framework computes in a parity check."""

from pathlib import Path
from typing import Literal

from crosstrain.backends import start_backend
from crosstrain.backends.api import ProcessGroup
from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.training.parity.probes import write_probes
from crosstrain.training.parity.trial import trials


class ProbeJob(WorkerJob):
    """It is the first framework's half of a parity check."""

    stage: Literal["probe"] = "probe"
    probe: Path


def run(job: ProbeJob, worker: WorkerSpec, rank: int) -> None:
    both = trials(job.config, job.data, job.graph, job.seed, worker.placement)
    backend = start_backend(job.framework.backend, both[0].spec, ProcessGroup())
    write_probes(job.probe, backend, both)
