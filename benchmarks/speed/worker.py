"""crosstrain's own training worker, with a stopwatch round the framework's part of each step."""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clock import Request

from crosstrain.launch.worker import run_worker
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.stages import train
from crosstrain.training.batches import Batches


def timed(function: Callable[..., Any], clock: Callable[[], float], into: list[float]) -> Any:
    def wrapper(*arguments: Any) -> Any:
        start = clock()
        result = function(*arguments)
        into.append(clock() - start)
        return result

    return wrapper


def measure(request: Request) -> dict[str, float]:
    build, in_framework, in_input = train.build_network, [], []

    def build_timed(*arguments: Any) -> Any:
        network = build(*arguments)
        network.train = timed(network.train, time.perf_counter, in_framework)
        return network

    train.build_network, Batches.at = build_timed, timed(Batches.at, time.thread_time, in_input)
    # All that `crosstrain worker` does, which would then end the process.
    assert not run_worker(Path(request["assignment"]), 0, None)
    files = RunFiles(Path(request["run"]))
    record = RunRecord.read(files.record)
    assert record.status == "ok"
    with files.steps.open() as file:
        rows = [row for row in csv.DictReader(file) if row["warmup"] in ("0", "false", "False")]
    seconds = sum(float(row["seconds"]) for row in rows)
    # The input thread works while a step runs, on one of the same cores.
    beside = sum(in_input[-len(rows) :]) / request["threads"]
    return {
        "samples_per_s": sum(int(row["samples"]) for row in rows) / seconds,
        "peak_memory_mb": record.usage.peak_memory_mb,
        "loop_share": (seconds - sum(in_framework[-len(rows) :]) + beside) / seconds,
    }
