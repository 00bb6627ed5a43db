"""Record what an experiment's first framework computes in a parity check."""

from pathlib import Path
from typing import Literal

from crosstrain.backends import load_backend
from crosstrain.backends.api import ProcessGroup
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.training.parity.probes import take_probes, write_probes
from crosstrain.training.parity.trial import trials


class ProbeJob(WorkerJob):
    """The first framework's half of a parity check."""

    stage: Literal["probe"] = "probe"
    probe: Path


def run(job: ProbeJob, worker_spec: WorkerSpec, rank: int) -> None:
    both = trials(job.setup, job.data, job.seed, worker_spec.placement)
    session = load_backend(job.framework.backend).start(both[0].spec, ProcessGroup())
    write_probes(job.probe, {t.spec.precision: take_probes(session, t) for t in both})
