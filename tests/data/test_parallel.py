import os
import signal
import subprocess
import sys

import psutil
import pytest

from crosstrain.data.sources.parallel import in_parallel
from crosstrain.errors import CrosstrainError

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


def test_only_a_few_tasks_are_taken_ahead():
    tasks = iter(range(-100, 0))
    results = in_parallel(abs, tasks)
    assert next(results) == 100
    assert len(list(tasks)) > 90
    results.close()


def test_a_worker_that_dies_is_an_error_and_not_a_hang():
    with pytest.raises(CrosstrainError, match="was killed"):
        list(in_parallel(os._exit, [1, 1]))


def test_workers_end_with_a_killed_parent():
    code = (
        "import time; from crosstrain.data.sources.parallel import in_parallel\n"
        "for _ in in_parallel(time.sleep, [0, 60, 60]): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.send_signal(signal.SIGKILL)
        # The pipe closes only when the workers, which share it, have gone.
        parent.communicate(timeout=30)
