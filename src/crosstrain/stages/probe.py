"""Record what an experiment's first framework computes in a parity check."""

from pathlib import Path

from crosstrain.backends import start_backend
from crosstrain.backends.api import ProcessGroup
from crosstrain.files import as_keyed
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, StartingJob, WorkerSpec
from crosstrain.training.parity.probes import write_probes
from crosstrain.training.parity.trial import trials


class ProbeJob(StartingJob):
    """The first framework's half of a parity check."""

    stage = "probe"
    probe: Path

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        both = trials(self.config, self.data, self.graph, self.seed, worker.placement)
        backend = start_backend(self.framework.backend, both[0].spec, ProcessGroup())
        write_probes(self.probe, backend, both)

    def run(self, placement: Placement) -> list[Path]:
        with as_keyed(self.digests):
            run_group(self, placement)
        return []
