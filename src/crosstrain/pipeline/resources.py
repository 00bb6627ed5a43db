"""What each job asks of the scheduler."""

from collections.abc import Callable, Iterable
from functools import cache
from math import ceil

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import SharedJob, WorkerJob, members_of
from crosstrain.launch.ranks import (
    DEFAULT_THREADS,
    EVERY_CORE,
    WORKER_MEMORY_MB,
    launcher_of,
    local_processes,
    roles_of,
    threads_wanted,
    worker_count,
)
from crosstrain.pipeline.deployment import Site, has_gres_gpu
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.snakemake import as_resources
from crosstrain.stages.prepare import PrepareJob
from crosstrain.study.schema import Setup
from crosstrain.timing.job import TimingJob

Value = int | str | None
_MEMORY_MB = {"prepare": 4000, "model": 2000, "check": 2000, "report": 4000}
_MINUTES = {"prepare": 120, "model": 15, "check": 15, "train": 240, "report": 30}
_OTHER_MINUTES = 60
_OF_GPUS = ("gpu", "gpu_model", "gpu_manufacturer")
_OF_NODES = ("mpi", "nodes", "tasks", "tasks_per_node", "tasks_per_gpu", "gres")


def _processes(job: WorkerJob, site: Site) -> int:
    return _workers_by_request(job, site) or local_processes(job)


def _workers_by_request(job: WorkerJob, site: Site) -> int | None:
    if site.is_local or job.setup.experiment.distribute.workers != "auto":
        return None
    # The submitting host and the node must agree, and the first sees none of the node's GPUs.
    return int(asked_by(job.setup).get("gpu") or 1)


def threads_of(planned: PlannedJob, site: Site) -> int:
    """Snakemake lowers this to `--cores`."""
    job = planned.spec.job
    if isinstance(job, SharedJob) and site.is_local:
        # It takes every core, so that no other job runs beside it.
        return EVERY_CORE
    own = DEFAULT_THREADS if isinstance(job, PrepareJob) else 1
    return max((_threads(member, site) for member in members_of(job)), default=own)


def _threads(job: WorkerJob, site: Site) -> int:
    processes, cores = _processes(job, site), asked_by(job.setup).get("cpus_per_task")
    if job.setup.experiment.execution.threads != "all" or site.is_local:
        return threads_wanted(job, processes)
    return cores if isinstance(cores, int) and cores > 0 else DEFAULT_THREADS * processes


def memory_of(planned: PlannedJob, site: Site, attempt: int) -> int:
    """In MB. A retry gets half as much again, once, in case memory was what it lacked."""
    job = planned.spec.job
    if isinstance(job, SharedJob):
        # Contenders that do not all fit take turns by launch.
        first = WORKER_MEMORY_MB * max(_processes(member, site) for member in job.members)
    elif not isinstance(job, WorkerJob):
        first = _MEMORY_MB[planned.stage]
    elif _spans_nodes(job, site):
        first = WORKER_MEMORY_MB * _tasks_per_node(job)
    else:
        first = WORKER_MEMORY_MB * _processes(job, site)
    return first if attempt == 1 else first * 3 // 2


def runtime_of(planned: PlannedJob) -> int:
    """In minutes. Training that needs longer goes on from its checkpoint in a retry."""
    job = planned.spec.job
    # Launching takes about as long again as the rounds.
    rounds = ceil(3 * job.options.budget / 60) if isinstance(job, TimingJob) else 0
    return _MINUTES.get(planned.stage, _OTHER_MINUTES) + rounds


def gpus_of(planned: PlannedJob, site: Site) -> int:
    return max((_gpus(member, site) for member in members_of(planned.spec.job)), default=0)


def _gpus(job: WorkerJob, site: Site) -> int:
    if not site.asks_for_gpu(job.setup):
        return 0
    # Spark's executors have GPUs of their own.
    if launcher_of(job) == "spark":
        return 0
    here = worker_count(job) if launcher_of(job) == "local" else 1
    return _workers_by_request(job, site) or here


def asked_by(setup: Setup) -> dict[str, Value]:
    """`execution.resources`, in the names and units that Snakemake keeps them in."""
    try:
        return _standardised(tuple(setup.experiment.execution.resources.items()))
    except CrosstrainError as error:
        raise CrosstrainError(f"{setup.place}.execution.resources: {error}") from None


@cache
def _standardised(written: tuple[tuple[str, int | str], ...]) -> dict[str, Value]:
    for name, value in written:
        if name.startswith("_") or name == "threads":
            raise CrosstrainError(f"{name} is no resource; for threads, set execution.threads")
        if name == "gpu" and not (isinstance(value, int) and value >= 0):
            raise CrosstrainError("gpu is a count; name a model with gpu_model")
        if name == "nodes" and not (isinstance(value, int) and value >= 1):
            raise CrosstrainError("nodes is a count of at least 1")
    try:
        return {name: each.value for name, each in as_resources(dict(written)).items()}
    except Exception as error:  # Snakemake's errors for a size or a time share no base class.
        raise CrosstrainError(str(error).partition("\n")[0]) from None


def resource_names(setups: Iterable[Setup]) -> set[str]:
    """The resources that `resource_of` decides."""
    names = {*_OF_GPUS, "nodes"}
    for setup in setups:
        names.update(asked_by(setup))
        if setup.experiment.distribute.launcher == "slurm":
            names.update(_OF_NODES)
    return names


def resource_of(
    planned: PlannedJob, site: Site, name: str, of_site: Callable[[str], Value]
) -> Value:
    """One resource of a job: the experiment's value, or else the site's. None leaves it out."""
    if not (members := members_of(planned.spec.job)):
        return None if name in _OF_GPUS else of_site(name)
    # The members of a shared job all ask for the same.
    job = members[0]
    asked, gpus = asked_by(job.setup), gpus_of(planned, site)
    if _spans_nodes(job, site):
        model = asked.get("gpu_model") or of_site("gpu_model")
        if name in (spread := _spread(job, with_gpus=gpus > 0, model=model)):
            return spread[name]
    elif name == "nodes":
        # Slurm would be free to take the GPUs of local workers from several nodes.
        return None if site.is_local or site.uses_pods else 1
    if name not in _OF_GPUS:
        return asked[name] if name in asked else of_site(name)
    # Slurm refuses a job that asks for its GPUs in two ways.
    if not gpus or (not site.is_local and has_gres_gpu(job.setup)):
        return None
    defaults: dict[str, Value] = {"gpu": gpus, "gpu_manufacturer": "nvidia"}
    return asked.get(name) or defaults.get(name) or of_site(name)


def _spans_nodes(job: WorkerJob, site: Site) -> bool:
    return launcher_of(job) == "slurm" and not site.is_local


def _nodes(job: WorkerJob) -> int:
    asked = asked_by(job.setup).get("nodes")
    return min(int(asked), len(roles_of(job))) if asked else worker_count(job)


def _tasks_per_node(job: WorkerJob) -> int:
    return ceil(len(roles_of(job)) / _nodes(job))


def _spread(job: WorkerJob, with_gpus: bool, model: Value) -> dict[str, Value]:
    """The same tasks and GPUs on every node, since a total would let Slurm part the two."""
    nodes, each = _nodes(job), _tasks_per_node(job)
    spread: dict[str, Value] = dict.fromkeys(_OF_GPUS) | {
        # With `mpi`, the plugin runs the job once and leaves srun to it.
        "mpi": "srun",
        "nodes": nodes,
        # The plugin takes one of these two, and neither as 1.
        "tasks": nodes if each == 1 else None,
        "tasks_per_node": each if each > 1 else None,
        "tasks_per_gpu": 0,
    }
    if with_gpus and not has_gres_gpu(job.setup):
        parts = ("gpu", model, ceil(worker_count(job) / nodes))
        spread["gres"] = ":".join(str(part) for part in parts if part)
    return spread
