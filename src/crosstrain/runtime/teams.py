"""How many processes a piece of work takes."""

from crosstrain.runtime.devices import visible_gpus
from crosstrain.training.work import Comparing, Probing, Work


def worker_count(work: Work) -> int:
    if isinstance(work, Probing | Comparing):
        return 1
    workers = work.setup.experiment.distribute.workers
    return max(1, len(visible_gpus())) if workers == "auto" else workers


def local_processes(work: Work) -> int:
    """Those that compute on the machine that runs the job."""
    return worker_count(work) if work.setup.experiment.distribute.launcher == "local" else 1
