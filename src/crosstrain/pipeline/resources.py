"""What each task asks of the scheduler."""

from crosstrain.pipeline.jobs import Preparing
from crosstrain.pipeline.tasks import Task
from crosstrain.runtime.teams import local_processes
from crosstrain.training.work import Work

DEFAULT_THREADS = 4


def threads_of(task: Task) -> int:
    """Snakemake lowers this to `--cores`."""
    duty = task.job.duty
    if isinstance(duty, Work):
        each = duty.setup.experiment.execution.threads or DEFAULT_THREADS
        return each * local_processes(duty)
    return DEFAULT_THREADS if isinstance(duty, Preparing) else 1
