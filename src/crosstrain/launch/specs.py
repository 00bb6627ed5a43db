"""Settle how a job runs on this machine: its workers' spec, command and variables."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from crosstrain.backends import load_info
from crosstrain.backends.info import Device, KernelOptions, processor
from crosstrain.environments.interpreter import environment_of
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Placement, WorkerJob, WorkerSpec
from crosstrain.launch.ranks import roles_of, worker_count
from crosstrain.machine.description import describe_machine
from crosstrain.machine.gpus import Gpu, choose_device, claim_gpus, refuse_unsuited_gpus
from crosstrain.results.records import WorkerPlacement
from crosstrain.study.experiments import Experiment
from crosstrain.study.schema import ExperimentConfig, Framework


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
    job: WorkerJob, placement: Placement, threads: int, workers_here: int, scratch: Path
) -> tuple[WorkerSpec, tuple[Gpu, ...]]:
    """Settle the spec for workers of so many threads, and claim a GPU for each if they need one."""
    device = choose_device(job.config)
    refuse_unsupported(job.config, job.framework, device)
    if device == "gpu":
        refuse_unsuited_gpus(job.config, job.framework)
    options = KernelOptions.of(job.config.experiment, device, threads)
    settings = kernel_settings(job.framework.backend, options, os.environ | placement.variables)
    waiting_since = time.time()
    gpus = (placement.gpus[:workers_here] or claim_gpus(workers_here)) if device == "gpu" else ()
    spec = WorkerSpec(
        job=job,
        machine=describe_machine(placement.hardware, gpus[0] if gpus else None),
        placement=WorkerPlacement(
            device=device, threads=threads, workers=worker_count(job), settings=settings
        ),
        # The wait for another job's GPU is no part of this one's start-up.
        started_at=placement.started_at + time.time() - waiting_since,
        world_size=len(roles_of(job)),
        scratch=scratch,
    )
    return spec, gpus


def worker_arguments(spec: WorkerSpec, rank: int, cores: Sequence[int] = ()) -> list[str]:
    assert spec.scratch
    file = spec.scratch / f"worker-{rank}.json"
    file.write_text(spec.model_dump_json(exclude_none=True), encoding="utf-8")
    return ["worker", str(file), f"--rank={rank}", "--cores", *map(str, cores)]


def worker_command(
    spec: WorkerSpec, arguments: list[str], own: Environment | None = None
) -> list[str]:
    environment = own or environment_of(spec.job.framework, spec.placement.device)
    environment.build()
    return [*environment.command, *arguments, f"--parent={os.getpid()}"]


def worker_variables(spec: WorkerSpec, gpu: Gpu | None) -> dict[str, str]:
    variables = os.environ | spec.placement.settings
    if spec.placement.device == "gpu":
        variables |= environment_of(spec.job.framework, "gpu").cuda_variables()
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""
    return variables
