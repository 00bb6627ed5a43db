"""Start a job's workers, here or through Slurm or Spark. Every command starts them this way."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from crosstrain import events
from crosstrain.backends.info import COMPILED_VARIABLE
from crosstrain.environments.virtual import Environment
from crosstrain.launch import slurm, spark
from crosstrain.launch.caches import empty_caches
from crosstrain.launch.forking import FOLDER_VARIABLE, ForkServer
from crosstrain.launch.job import (
    LONE_JOB,
    THREAD_VARIABLES,
    LoneJob,
    Placement,
    WorkerJob,
    WorkerSpec,
)
from crosstrain.launch.processes import Processes
from crosstrain.launch.ranks import Role, launcher_of, local_processes, roles_of, worker_count
from crosstrain.launch.remote import start_remotely
from crosstrain.launch.specs import (
    assign,
    refuse_unsupported,
    worker_arguments,
    worker_command,
    worker_variables,
)
from crosstrain.launch.supervisor import Supervisor
from crosstrain.machine.cores import divide_cores
from crosstrain.scratch import scratch_folder

LONE_SETTINGS = {"CUDA_VISIBLE_DEVICES": ""}
CONTAINERS_VARIABLE = "CROSSTRAIN_CONTAINERS"
"""Under Apptainer, how to enter the image of each of a shared job's members, and start there."""


@contextmanager
def start_group(job: WorkerJob, placement: Placement) -> Iterator[Supervisor]:
    """Start the workers. Any that outlive the block are killed."""
    if (launcher := launcher_of(job)) == "local":
        with scratch_folder() as scratch, Processes() as processes:
            _start_here(job, placement, processes, scratch)
            yield Supervisor(roles_of(job), scratch, processes)
        return
    refuse_unsupported(job.config, job.framework, None)
    remote = slurm.launcher(job, placement.threads) if launcher == "slurm" else spark.launcher(job)
    with start_remotely(remote, job, placement) as supervisor:
        yield supervisor


def run_group(job: WorkerJob, placement: Placement) -> None:
    if launcher_of(job) == "local":
        _warn_of_few_cores(job, placement.threads)
    with start_group(job, placement) as group:
        group.wait()


def run_alone(job: LoneJob, placement: Placement) -> None:
    job.environment.build()
    with scratch_folder() as scratch, Processes() as processes:
        (file := scratch / LONE_JOB).write_text(job.model_dump_json(exclude_none=True), "utf-8")
        command = [*job.environment.command, "worker", str(file), f"--parent={os.getpid()}"]
        processes.start(0, command, os.environ | LONE_SETTINGS, placement.lock)
        Supervisor([Role("worker 0", 0)], scratch, processes).wait()


def member_name(job: WorkerJob) -> str:
    return f"{job.config.name}/{job.framework.name}/{job.framework.lock}"


def _shares(job: WorkerJob, granted: int) -> int:
    """A coordinator, its evaluator and its servers get a share of the cores, if one is to spare."""
    return max(worker_count(job), min(local_processes(job), granted))


def _start_here(job: WorkerJob, placement: Placement, processes: Processes, scratch: Path) -> None:
    workers, shares = worker_count(job), _shares(job, placement.threads)
    cores = divide_cores(placement.cores, shares)
    spare = cores[-1] if shares > workers else placement.cores
    spec, gpus = assign(job, placement, max(1, placement.threads // shares), workers, scratch)
    container = json.loads(os.environ.get(CONTAINERS_VARIABLE, "{}")).get(member_name(job))
    for rank, role in enumerate(roles_of(job)):
        own = spare if role.worker is None else cores[role.worker]
        gpu = gpus[role.worker] if gpus and role.worker is not None else None
        variables = worker_variables(spec, gpu) | placement.variables | spec.placement.settings
        cold = empty_caches(scratch / "caches", variables) if placement.has_cold_caches else {}
        variables, arguments = variables | cold, worker_arguments(spec, rank, own)
        if container:
            # A container starts with none of the host's variables.
            names = {*spec.placement.settings, *THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES", *cold}
            passed = [f"{name}={variables[name]}" for name in sorted(names & variables.keys())]
            command = [*container[0], *passed, *container[1], *arguments]
            processes.start(rank, command, os.environ, placement.lock, is_launcher=True)
        else:
            command = worker_command(spec, arguments, placement.environment)
            # A fork server has read the caches' variables already.
            server = None if cold or placement.environment else _fork_server(spec, own, variables)
            if server and placement.shares_compiled and FOLDER_VARIABLE in os.environ:
                variables[COMPILED_VARIABLE] = str(Path(os.environ[FOLDER_VARIABLE], "compiled"))
            processes.start(rank, command, variables, placement.lock, server=server)


def _fork_server(
    spec: WorkerSpec, cores: Sequence[int], variables: Mapping[str, str]
) -> ForkServer | None:
    """CUDA does not survive a fork, and nothing is known of a user's own interpreter."""
    framework, placement = spec.job.framework, spec.placement
    if placement.device == "gpu" or framework.python:
        return None
    conditions = placement.settings | {name: variables.get(name, "") for name in THREAD_VARIABLES}
    return ForkServer(Environment.of(framework).command, framework.backend, cores, conditions)


def _warn_of_few_cores(job: WorkerJob, granted: int) -> None:
    shares = _shares(job, granted)
    threads, wanted = max(1, granted // shares), job.config.experiment.execution.thread_limit
    if local_processes(job) > granted:
        count = len(roles_of(job))
        events.warn(f"{count} processes share {granted} core(s), so their speed means little")
    elif wanted and wanted > threads:
        each = " to each worker" if shares > 1 else ""
        events.warn(f"execution.threads is {wanted}, but only {threads} were granted{each}")
