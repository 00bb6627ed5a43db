"""Start the workers of a job whose members, of several frameworks, share one machine."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.launch.local import Allocation, threads_of_each
from crosstrain.launch.processes import Processes
from crosstrain.launch.ranks import roles_of, threads_wanted, worker_count
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.launch.specs import (
    THREAD_VARIABLES,
    WorkerRequest,
    assign,
    fork_server,
    worker_arguments,
    worker_command,
    worker_variables,
)
from crosstrain.launch.supervisor import Supervisor
from crosstrain.machine.cores import divide_cores, usable_cores
from crosstrain.machine.gpus import Gpu
from crosstrain.timing.caches import empty_caches

CONTAINERS_VARIABLE = "CROSSTRAIN_CONTAINERS"
"""Under Apptainer it holds, by each member's position, how to enter its image and start there."""


@dataclass(frozen=True)
class Member:
    job: WorkerJob
    position: int
    allocation: Allocation
    gpus: Sequence[Gpu]
    """The job holds these, and a member takes the first few."""
    is_cold: bool = False
    """Its compilers start with empty disk caches."""

    @property
    def granted(self) -> int:
        """It gets as many cores as a training job of its experiment would."""
        return min(threads_wanted(self.job), self.allocation.threads)

    @property
    def cores(self) -> tuple[int, ...]:
        return (self.allocation.cores or usable_cores())[: self.granted]

    def start(self, processes: Processes, scratch: Path) -> tuple[WorkerSpec, Supervisor]:
        job, allocation, workers = self.job, self.allocation, worker_count(self.job)
        environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(self.granted))
        threads = threads_of_each(self.granted, workers)
        request = WorkerRequest(job=job, threads=threads, hardware=allocation.hardware)
        spec, gpus = assign(request, workers, time.time(), scratch, environment, self.gpus)
        containers = json.loads(os.environ.get(CONTAINERS_VARIABLE, "{}"))
        for rank, cores in enumerate(divide_cores(self.cores, workers)):
            variables = worker_variables(spec, gpus[rank] if gpus else None, environment)
            cold = empty_caches(scratch / "caches", variables) if self.is_cold else {}
            variables |= cold
            if container := containers.get(str(self.position)):
                # A container starts with none of the host's variables.
                names = {*spec.placement.settings, *THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES"}
                names.update(cold)
                own = [f"{name}={variables[name]}" for name in sorted(names & variables.keys())]
                command = [*container[0], *own, *container[1], *worker_arguments(spec, rank, cores)]
                processes.start(rank, command, os.environ, allocation.lock, is_launcher=True)
            else:
                command, server = (
                    worker_command(spec, rank, cores),
                    # A server has read the caches' variables already.
                    None if cold else fork_server(spec, cores, variables),
                )
                processes.start(rank, command, variables, allocation.lock, server=server)
        return spec, Supervisor(roles_of(job), Rendezvous(scratch, workers), allocation.log)
