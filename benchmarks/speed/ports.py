"""Port ResNet-50 and `gpt` to each framework, and time each port beside `stock` there."""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from contenders import Contender, Servers
from jobs import Workload, workload
from race import race
from tables import ratio, table

from crosstrain.bundle import OWN_COMMAND
from crosstrain.study.schema import TimingOptions

TARGETS = {"torch": "torch", "tensorflow": "keras", "paddle": "paddle", "jax": "flax"}
MOST_LINES, LEAST_SPEED = 150, 0.9
_ADAM = {"optimizer": {"name": "adam", "lr": 1e-3}}


def workloads(folder: Path) -> list[Workload]:
    layer = {"call": "torchvision.models:resnet50", "args": {"num_classes": "classes"}}
    resnet = Workload("resnet50", (64, 64, 3), [{"torch": layer}], {"batch_size": 16}, folder)
    both = resnet, workload("gpt", folder)
    return [replace(job, experiment=_ADAM | {"batch_size": job.batch_size}) for job in both]


def port(name: str, request: dict[str, Any], framework: str) -> Path:
    """Write the port unless it is there. Its own test runs it at other sizes of input."""
    folder, shape = Path(request["ports"], framework), request["shape"]
    given = f"{shape[0]}:ids={request['classes']}" if len(shape) == 1 else "3x64x64"
    source = [request["call"], "--args", json.dumps(request["arguments"]), "--input", given]
    if not (folder / "model.py").exists():
        command = [*OWN_COMMAND, "port", *source, "--to", TARGETS[framework], "-o", folder]
        said = subprocess.run(command, capture_output=True, text=True)
        if said.returncode or not re.search("Takes .* any", said.stdout):
            shutil.rmtree(folder, ignore_errors=True)
            sys.exit(f"{name} has no port of any size:\n{said.stdout}{said.stderr}")
    return folder / "model.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="resnet50 or gpt; default: both")
    parser.add_argument("--frameworks", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--budget", type=float, default=30, help="seconds of rounds for a pair")
    parser.add_argument("--directory", type=Path, default=Path("results/ports"))
    options = parser.parse_args()
    (folder := options.directory.resolve()).mkdir(parents=True, exist_ok=True)
    jobs = [job for job in workloads(folder) if job.name in (options.only or [job.name])]
    with ThreadPoolExecutor(2) as pool:
        ports = {
            (e.name, each): pool.submit(port, e.name, e.for_peers(), each)
            for e in jobs
            for each in options.frameworks
        }
    files = {key: each.result() for key, each in ports.items()}
    rows, is_met = {job.name: list[str]() for job in jobs}, True
    with Servers(folder, threads=2) as servers:
        for job in jobs:
            for framework in options.frameworks:
                pair = Contender(framework, "port"), Contender(framework, "stock")
                timing = TimingOptions(precision=0.03, budget=options.budget)
                found = race(job, [pair], servers, timing).log_ratios(*pair)
                lines = len(files[job.name, framework].read_text().splitlines())
                rows[job.name].append(f"{lines} lines, {ratio(found)}")
                speed = math.exp(statistics.fmean(found.values()))
                is_met &= lines <= MOST_LINES and speed >= LEAST_SPEED
    print(table("The port over `stock`", [TARGETS[each] for each in options.frameworks], rows))
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
