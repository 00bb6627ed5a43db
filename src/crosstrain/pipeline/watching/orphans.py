"""Stop a local job whose invocation was killed, and so could not stop it."""

import atexit
import os
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from crosstrain.pipeline.watching.stopping import local_jobs
from crosstrain.scratch import is_abandoned, scratch_folder
from crosstrain.workspace import INVOCATION_VARIABLE, WORKSPACE

_SAVING_S = 30.0


def tie_jobs_to_this_process() -> None:
    """Have the jobs that this process starts end when it does, however it ends."""
    stack = ExitStack()
    # In the working directory, which every container sees and no cleaner of /tmp does.
    os.environ[INVOCATION_VARIABLE] = str(stack.enter_context(scratch_folder(WORKSPACE.absolute())))
    atexit.register(stack.close)


def end_with_invocation() -> None:
    """Call it in a job. One that a cluster runs, or that was started by hand, goes on."""
    if folder := os.environ.get(INVOCATION_VARIABLE):
        threading.Thread(target=_stop_when_abandoned, args=(Path(folder),), daemon=True).start()


def _stop_when_abandoned(folder: Path) -> None:
    # A job that starts after the kill may find that the folder has been cleared away.
    if folder.exists() and not is_abandoned(folder, wait=True):
        return
    # The first has a run save a checkpoint, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in (*local_jobs(), psutil.Process()):
            with suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(_SAVING_S)
