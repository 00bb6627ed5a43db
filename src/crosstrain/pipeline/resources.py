"""What each task asks of the scheduler."""

from functools import cache

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.jobs import Preparing
from crosstrain.pipeline.site import Site, has_gres_gpu
from crosstrain.pipeline.tasks import Task
from crosstrain.runtime.teams import launcher_of, local_processes
from crosstrain.study.schema import Setup
from crosstrain.training.work import Work

Value = int | str | None
DEFAULT_THREADS = 4
_MEMORY_MB = {"prepare": 4000, "check": 2000, "report": 4000}
_WORKER_MEMORY_MB = 8000
_MINUTES = {"prepare": 120, "check": 15, "train": 240, "report": 30}
_OTHER_MINUTES = 60


def _processes(work: Work, site: Site) -> int:
    if site.is_local or work.setup.experiment.distribute.workers != "auto":
        return local_processes(work)
    # The submitting host and the node must agree, and the first sees none of the node's GPUs.
    return int(asked_by(work.setup).get("gpu") or 1)


def threads_of(task: Task, site: Site) -> int:
    """Snakemake lowers this to `--cores`."""
    duty = task.job.duty
    if isinstance(duty, Work):
        each = duty.setup.experiment.execution.threads or DEFAULT_THREADS
        return each * _processes(duty, site)
    return DEFAULT_THREADS if isinstance(duty, Preparing) else 1


def memory_of(task: Task, site: Site, attempt: int) -> int:
    """In MB. A retry gets half as much again, once, in case memory was what it lacked."""
    duty = task.job.duty
    first = (
        _WORKER_MEMORY_MB * _processes(duty, site)
        if isinstance(duty, Work)
        else _MEMORY_MB[task.stage]
    )
    return first if attempt == 1 else first * 3 // 2


def runtime_of(task: Task) -> int:
    """In minutes. Training that needs longer goes on from its checkpoint in a retry."""
    return _MINUTES.get(task.stage, _OTHER_MINUTES)


def gpus_of(task: Task, site: Site) -> int:
    duty = task.job.duty
    if not isinstance(duty, Work) or not site.asks_for_gpu(duty.setup):
        return 0
    # Spark's executors have GPUs of their own.
    return 0 if launcher_of(duty) == "spark" else _processes(duty, site)


def asked_by(setup: Setup) -> dict[str, Value]:
    """`execution.resources`, in the names and units that Snakemake keeps them in."""
    try:
        return _standardised(tuple(setup.experiment.execution.resources.items()))
    except CrosstrainError as error:
        raise CrosstrainError(f"{setup.place}.execution.resources: {error}") from None


@cache
def _standardised(written: tuple[tuple[str, int | str], ...]) -> dict[str, Value]:
    from snakemake.resources import Resources

    for name, value in written:
        if name.startswith("_") or name == "threads":
            raise CrosstrainError(f"{name} is no resource; for threads, set execution.threads")
        if name == "gpu" and not (isinstance(value, int) and value >= 0):
            raise CrosstrainError("gpu is a count; name a model with gpu_model")
    try:
        return {name: each.value for name, each in Resources.from_mapping(dict(written)).items()}
    except Exception as error:  # Snakemake's errors for a size or a time share no base class.
        raise CrosstrainError(str(error).partition("\n")[0]) from None


def settle(task: Task, site: Site, name: str, of_site: Value) -> Value:
    """One resource of a job: the experiment's value, or else the site's. None leaves it out."""
    duty = task.job.duty
    asked = asked_by(duty.setup) if isinstance(duty, Work) else {}
    if name not in ("gpu", "gpu_model", "gpu_manufacturer"):
        return asked.get(name, of_site)
    count = gpus_of(task, site)
    # Slurm refuses a job that asks for its GPUs in two ways.
    if not count or (not site.is_local and isinstance(duty, Work) and has_gres_gpu(duty.setup)):
        return None
    defaults: dict[str, Value] = {"gpu": count, "gpu_manufacturer": "nvidia"}
    return asked.get(name) or defaults.get(name, of_site)
