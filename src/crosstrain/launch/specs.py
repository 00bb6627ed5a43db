"""Settle how a piece of work runs on this machine, and start its worker processes."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from crosstrain.backends import load_info
from crosstrain.backends.info import Device, KernelOptions
from crosstrain.environments.interpreter import environment_of
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.launch.forking import ForkServer
from crosstrain.launch.job import AnyWorkerJob, WorkerSpec
from crosstrain.launch.ranks import roles_of, worker_count
from crosstrain.machine.description import describe_machine, processor
from crosstrain.machine.gpus import Gpu, choose_device, claim_gpus, refuse_unsuited_gpus
from crosstrain.results.records import Record, WorkerPlacement
from crosstrain.study.experiments import Experiment
from crosstrain.study.schema import ExperimentConfig, Framework

# Snakemake sets these for a job on the host, and the rounding of some kernels follows them.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class WorkerRequest(Record):
    """What is settled before it is known which machines do the work."""

    job: AnyWorkerJob
    threads: int
    """For each worker."""
    hardware: str | None = None
    on_one_machine: bool = True


def refuse_unsupported(
    config: ExperimentConfig, framework: Framework, device: Device | None
) -> None:
    if why := load_info(framework.backend).refusal(config.experiment, device):
        raise CrosstrainError(
            f"{config.place}.{why}. Change it, or leave {framework.name} out of this experiment's "
            "`frameworks`."
        )
    if why := _refusal_on_servers(config.experiment):
        raise CrosstrainError(f"{config.place}.{why}; leave one of the two out")


def _refusal_on_servers(experiment: Experiment) -> str | None:
    execution, distribute = experiment.execution, experiment.distribute
    if distribute.strategy != "parameter_server":
        return None
    if execution.is_compiled:
        key = "xla" if execution.xla else "compile"
        return f"execution.{key}: XLA cannot compile a step whose weights are on parameter servers"
    if experiment.micro_batches > 1:
        return "micro_batches: parameter servers apply each gradient as it comes"
    if execution.profile:
        return "execution.profile: with parameter servers it would trace only the coordinator"
    if experiment.cache_features:
        return "cache_features: workers under parameter servers cannot share cached features"
    return None


def kernel_settings(
    backend: str, options: KernelOptions, environment: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Return the variables that steer a worker's kernels, the user's own among them."""
    info = load_info(backend)
    settings = {name: environment[name] for name in sorted(info.STEERING & environment.keys())}
    if options.device == "gpu" and options.precision != "tf32":
        # NVIDIA's libraries obey this whatever a framework asks of them.
        settings["NVIDIA_TF32_OVERRIDE"] = "0"
    return settings | info.variables(options, processor())


def assign(
    request: WorkerRequest,
    workers_here: int,
    started_at: float,
    scratch: Path,
    environment: Mapping[str, str] = os.environ,
    held: Sequence[Gpu] = (),
) -> tuple[WorkerSpec, tuple[Gpu, ...]]:
    """Also returns a GPU for each worker here, if the work is for GPUs, from any `held`."""
    job, threads = request.job, request.threads
    device = choose_device(job.config)
    refuse_unsupported(job.config, job.framework, device)
    if device == "gpu":
        refuse_unsuited_gpus(job.config, job.framework)
    options = KernelOptions.of(job.config.experiment, device, threads)
    settings = kernel_settings(job.framework.backend, options, environment)
    waiting_since = time.time()
    gpus = (tuple(held[:workers_here]) or claim_gpus(workers_here)) if device == "gpu" else ()
    # The wait for another job's GPU is no part of this one's start-up.
    started_at += time.time() - waiting_since
    worker_spec = WorkerSpec(
        job=job,
        machine=describe_machine(request.hardware, gpus[0] if gpus else None),
        placement=WorkerPlacement(
            device=device, threads=threads, workers=worker_count(job), settings=settings
        ),
        started_at=started_at,
        world_size=len(roles_of(job)),
        scratch=scratch,
    )
    return worker_spec, gpus


def worker_arguments(worker_spec: WorkerSpec, rank: int, cores: Sequence[int]) -> list[str]:
    assert worker_spec.scratch
    file = worker_spec.scratch / f"worker-{rank}.json"
    file.write_text(worker_spec.model_dump_json(exclude_none=True), encoding="utf-8")
    return ["worker", str(file), f"--rank={rank}", "--cores", *map(str, cores)]


def worker_command(worker_spec: WorkerSpec, rank: int, cores: Sequence[int] = ()) -> list[str]:
    environment = environment_of(worker_spec.job.framework, worker_spec.placement.device)
    environment.build()
    arguments = worker_arguments(worker_spec, rank, cores)
    return [*environment.command, *arguments, f"--parent={os.getpid()}"]


def fork_server(
    worker_spec: WorkerSpec, cores: Sequence[int], variables: Mapping[str, str]
) -> ForkServer | None:
    """CUDA does not survive a fork, and nothing is known of a user's own interpreter."""
    framework, placement = worker_spec.job.framework, worker_spec.placement
    if placement.device == "gpu" or framework.python:
        return None
    conditions = placement.settings | {name: variables.get(name, "") for name in THREAD_VARIABLES}
    return ForkServer(Environment.of(framework).command, framework.backend, cores, conditions)


def worker_variables(
    worker_spec: WorkerSpec, gpu: Gpu | None, environment: Mapping[str, str] = os.environ
) -> dict[str, str]:
    variables = {**environment, **worker_spec.placement.settings}
    if worker_spec.placement.device == "gpu":
        variables |= environment_of(worker_spec.job.framework, "gpu").cuda_variables()
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""
    return variables
