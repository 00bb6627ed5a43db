"""Settle how a piece of work runs on this machine, and start its worker processes."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from crosstrain.backends import load_settings
from crosstrain.backends.support import Device
from crosstrain.errors import CrosstrainError
from crosstrain.runtime.devices import Gpu, choose_device, claim_gpus
from crosstrain.runtime.environments import Environment
from crosstrain.runtime.machine import describe_machine, processor
from crosstrain.runtime.teams import members_of, worker_count
from crosstrain.study.experiments import Experiment
from crosstrain.study.records import Placement, Record
from crosstrain.study.schema import Framework, Setup
from crosstrain.training.work import AnyWork, Assignment


class Commission(Record):
    """What is settled before it is known which machines do the work."""

    work: AnyWork
    threads: int
    """For each worker."""
    hardware: str | None = None
    on_one_machine: bool = True


def refuse_unsupported(setup: Setup, framework: Framework, device: Device | None) -> None:
    if why := load_settings(framework.backend).refusal(setup.experiment, device):
        raise CrosstrainError(
            f"{setup.place}.{why}. Change it, or leave {framework.name} out of this experiment's "
            "`frameworks`."
        )
    if why := _refusal_for_teams(setup.experiment):
        raise CrosstrainError(f"{setup.place}.{why}; leave one of the two out")


def _refusal_for_teams(experiment: Experiment) -> str | None:
    execution, distribute = experiment.execution, experiment.distribute
    if distribute.strategy != "parameter_server":
        return None
    if execution.xla:
        return "execution.xla: XLA cannot compile a step whose weights are on parameter servers"
    if execution.profile:
        return "execution.profile: with parameter servers it would trace only the coordinator"
    if experiment.cache_features:
        return "cache_features: workers under parameter servers cannot share cached features"
    return None


def assign(
    commission: Commission, workers_here: int, started_at: float, scratch: Path
) -> tuple[Assignment, tuple[Gpu, ...]]:
    """Also returns a GPU for each worker here, if the work is for GPUs."""
    work, threads = commission.work, commission.threads
    device = choose_device(work.setup)
    refuse_unsupported(work.setup, work.framework, device)
    settings = load_settings(work.framework.backend)
    inherited = {name: os.environ[name] for name in sorted(settings.STEERING & os.environ.keys())}
    preset = work.setup.experiment.execution.preset
    chosen = settings.variables(preset, device, threads, processor())
    waiting_since = time.time()
    gpus = claim_gpus(workers_here) if device == "gpu" else ()
    # The wait for another job's GPU is no part of this one's start-up.
    started_at += time.time() - waiting_since
    assignment = Assignment(
        work=work,
        machine=describe_machine(commission.hardware, gpus[0] if gpus else None),
        placement=Placement(
            device=device, threads=threads, workers=worker_count(work), settings=inherited | chosen
        ),
        started_at=started_at,
        members=len(members_of(work)),
        scratch=scratch,
    )
    return assignment, gpus


def worker_command(assignment: Assignment, rank: int, cores: Sequence[int] = ()) -> list[str]:
    assert assignment.scratch
    environment = Environment.of(assignment.work.framework, assignment.placement.device)
    environment.build()
    file = assignment.scratch / f"assignment-{rank}.json"
    file.write_text(assignment.model_dump_json(exclude_none=True), encoding="utf-8")
    options = [f"--rank={rank}", f"--parent={os.getpid()}", "--cores", *map(str, cores)]
    return [*environment.command, "worker", str(file), *options]


def worker_variables(assignment: Assignment, gpu: Gpu | None) -> dict[str, str]:
    variables = os.environ | assignment.placement.settings
    if assignment.placement.device == "gpu":
        variables["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""
    return variables
