"""Follow a run's steps and epochs, and hand them to a tracker."""

import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from crosstrain import events
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.tracking import Tracker, Watch

INTERVAL_S = 1.0
NICENESS = 10
"""About a tenth of a busy core, which is enough to keep up."""
Row = dict[str, str]


class GrowingTable:
    """Gives each row once, though the file may appear late, end in half a line or be replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._columns: list[str] = []
        self._last_step = -1

    def new_rows(self) -> Iterator[Row]:
        self._reopen_if_replaced()
        while self._file and (line := self._file.readline()):
            if not line.endswith(b"\n"):
                self._file.seek(-len(line), os.SEEK_CUR)
                return
            cells = line.decode().rstrip("\n").split(",")
            if not self._columns:
                self._columns = cells
                continue
            row = dict(zip(self._columns, cells, strict=True))
            if int(row["step"]) > self._last_step:
                self._last_step = int(row["step"])
                yield row

    def _reopen_if_replaced(self) -> None:
        with suppress(FileNotFoundError):
            now = self._path.stat()
            if not (self._file and os.path.samestat(now, os.fstat(self._file.fileno()))):
                self.close()
                self._file, self._columns = self._path.open("rb"), []

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def follow(watch: Watch) -> None:
    """Feed the tracker until stdin closes, which also happens when the job is killed."""
    ended = threading.Event()
    threading.Thread(target=_await_the_end, args=(ended, watch.patience_s), daemon=True).start()
    tracker: Tracker = importlib.import_module(f"{__package__}.{watch.tracker}").Tracker(watch)
    events.send(events.Event("ready"))
    _yield_to_the_run()
    files, is_last_pass = RunFiles(watch.run), False
    with closing(GrowingTable(files.steps)) as steps, closing(GrowingTable(files.epochs)) as epochs:
        while not is_last_pass:
            is_last_pass = ended.wait(INTERVAL_S)
            for row in steps.new_rows():
                tracker.log(int(row["step"]), _of_step(row))
            for row in epochs.new_rows():
                tracker.log(int(row["step"]), _of_epoch(row))
            tracker.flush()
    tracker.finish(_outcome(files))


def _yield_to_the_run() -> None:
    # On Linux each thread has a priority of its own, and W&B's client has started a process.
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError, psutil.Error):
            threads = process.threads() if sys.platform == "linux" else []
            for number in (process.pid, *(thread.id for thread in threads)):
                os.setpriority(os.PRIO_PROCESS, number, NICENESS)


def _await_the_end(ended: threading.Event, patience_s: float) -> None:
    # Not through sys.stdin, whose lock would abort the interpreter's exit.
    os.read(sys.stdin.fileno(), 1)
    ended.set()
    # The job ends a tracker that hangs. This is for when there is no job left to do it.
    time.sleep(2 * patience_s)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)


def _of_step(row: Row) -> dict[str, float]:
    # The objective's metrics lie between these two columns.
    columns = list(row)
    names = columns[columns.index("loss") : columns.index("lr") + 1]
    scalars = {f"train/{name}": float(row[name]) for name in names if row[name]}
    if not float(row["warmup"]) and (seconds := float(row["seconds"])):
        scalars["train/samples_per_s"] = float(row["samples"]) / seconds
    return scalars


def _of_epoch(row: Row) -> dict[str, float]:
    scores = [column.removeprefix("val_") for column in row if column.startswith("val_")]
    columns = {
        "epoch/number": "epoch",
        **{f"epoch/train_{name}": f"train_{name}" for name in scores},
        "epoch/samples_per_s": "samples_per_s",
        **{f"{row['scored_on']}/{name}": f"val_{name}" for name in scores},
    }
    return {name: float(row[column]) for name, column in columns.items() if row[column]}


def _outcome(files: RunFiles) -> dict[str, Any]:
    if not files.record.exists():
        return {"status": "interrupted"}
    record = RunRecord.read(files.record)
    return {
        "status": record.status,
        "parameters": record.parameters,
        "trainable_parameters": record.trainable_parameters,
        "peak_memory_mb": record.usage.peak_memory_mb,
        "marks": " ".join(record.marks),
    }
