"""Map a function over a stream in several processes, in order and with little in flight."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import TypeVar

from crosstrain.errors import CrosstrainError

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    # Processes, since decoding a small image is mostly Python, which threads cannot share out.
    items = iter(items)
    first = list(islice(items, _cores()))
    if len(first) < 2:
        yield from map(function, chain(first, items))
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(len(first), context, _follow_parent)
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise CrosstrainError(
            "a process that decodes images was killed, most likely for lack of memory; run with "
            "fewer cores"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    available = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Snakemake tells a job its share of the cores through this variable.
    granted = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available, int(granted))) if granted.isdecimal() else available


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
