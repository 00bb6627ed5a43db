"""What each job asks of the scheduler."""

from collections.abc import Callable, Iterable
from functools import cache
from math import ceil

from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import SharedJob, WorkerJob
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
from crosstrain.pipeline.deployment import Deployment, has_gres_gpu
from crosstrain.pipeline.engine.arguments import standardised
from crosstrain.pipeline.engine.workflow import Value
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.study.schema import ExperimentConfig

_MEMORY_WITHOUT_WORKERS_MB = 2000
_OF_GPUS = ("gpu", "gpu_model", "gpu_manufacturer")
_OF_NODES = ("mpi", "nodes", "tasks", "tasks_per_node", "tasks_per_gpu", "gres")


def _processes(job: WorkerJob, deployment: Deployment) -> int:
    return _workers_by_request(job, deployment) or local_processes(job)


def _workers_by_request(job: WorkerJob, deployment: Deployment) -> int | None:
    if deployment.is_local or job.config.experiment.distribute.workers != "auto":
        return None
    # The submitting host and the node must agree, and the first sees none of the node's GPUs.
    return int(asked_by(job.config).get("gpu") or 1)


def threads_of(planned: PlannedJob, deployment: Deployment) -> int:
    """Snakemake lowers this to `--cores`."""
    job = planned.spec.job
    if isinstance(job, SharedJob) and deployment.is_local:
        # It takes every core, so that no other job runs beside it.
        return EVERY_CORE
    return max((_threads(member, deployment) for member in job.worker_jobs), default=1)


def _threads(job: WorkerJob, deployment: Deployment) -> int:
    processes, cores = _processes(job, deployment), asked_by(job.config).get("cpus_per_task")
    if job.config.experiment.execution.threads != "all" or deployment.is_local:
        return threads_wanted(job, processes)
    return cores if isinstance(cores, int) and cores > 0 else DEFAULT_THREADS * processes


def memory_of(planned: PlannedJob, deployment: Deployment) -> int:
    """In MB. Contenders that do not all fit take turns by launch, so the largest decides."""
    counts = (
        _tasks_per_node(job) if _spans_nodes(job, deployment) else _processes(job, deployment)
        for job in planned.spec.job.worker_jobs
    )
    return WORKER_MEMORY_MB * max(counts, default=0) or _MEMORY_WITHOUT_WORKERS_MB


def gpus_of(planned: PlannedJob, deployment: Deployment) -> int:
    return max((_gpus(member, deployment) for member in planned.spec.job.worker_jobs), default=0)


def _gpus(job: WorkerJob, deployment: Deployment) -> int:
    if not deployment.asks_for_gpu(job.config):
        return 0
    # Spark's executors have GPUs of their own.
    if launcher_of(job) == "spark":
        return 0
    here = worker_count(job) if launcher_of(job) == "local" else 1
    return _workers_by_request(job, deployment) or here


def asked_by(config: ExperimentConfig) -> dict[str, Value]:
    """`execution.resources`, in the names and units that Snakemake keeps them in."""
    try:
        return _standardised(tuple(config.experiment.execution.resources.items()))
    except CrosstrainError as error:
        raise CrosstrainError(f"{config.place}.execution.resources: {error}") from None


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
        return standardised(dict(written))
    except Exception as error:  # Snakemake's errors for a size or a time share no base class.
        raise CrosstrainError(str(error).partition("\n")[0]) from None


def resource_names(configs: Iterable[ExperimentConfig]) -> set[str]:
    """The resources that `resource_of` decides."""
    names = {*_OF_GPUS, "nodes"}
    for config in configs:
        names.update(asked_by(config))
        if config.experiment.distribute.launcher == "slurm":
            names.update(_OF_NODES)
    return names


def resource_of(
    planned: PlannedJob, deployment: Deployment, name: str, of_site: Callable[[str], Value]
) -> Value:
    """One resource of a job: the experiment's value, or else the site's. None leaves it out."""
    if not (members := planned.spec.job.worker_jobs):
        return None if name in _OF_GPUS else of_site(name)
    # The members of a shared job all ask for the same.
    job = members[0]
    asked, gpus = asked_by(job.config), gpus_of(planned, deployment)
    if _spans_nodes(job, deployment):
        model = asked.get("gpu_model") or of_site("gpu_model")
        if name in (spread := _spread(job, with_gpus=gpus > 0, model=model)):
            return spread[name]
    elif name == "nodes":
        # Slurm would be free to take the GPUs of local workers from several nodes.
        return None if deployment.is_local or deployment.uses_pods else 1
    if name not in _OF_GPUS:
        return asked[name] if name in asked else of_site(name)
    # Slurm refuses a job that asks for its GPUs in two ways.
    if not gpus or (not deployment.is_local and has_gres_gpu(job.config)):
        return None
    defaults: dict[str, Value] = {"gpu": gpus, "gpu_manufacturer": "nvidia"}
    return asked.get(name) or defaults.get(name) or of_site(name)


def _spans_nodes(job: WorkerJob, deployment: Deployment) -> bool:
    return launcher_of(job) == "slurm" and not deployment.is_local


def _nodes(job: WorkerJob) -> int:
    asked = asked_by(job.config).get("nodes")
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
    if with_gpus and not has_gres_gpu(job.config):
        parts = ("gpu", model, ceil(worker_count(job) / nodes))
        spread["gres"] = ":".join(str(part) for part in parts if part)
    return spread
