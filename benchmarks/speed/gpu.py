"""Time both presets on a GPU beside hand-written PyTorch. docs/gpus.md gives the method."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from jobs import Workload, workload
from tables import table

from crosstrain.environments.interpreter import environment_of
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.study.schema import Framework

PEER, FRAMEWORKS = "hand-written PyTorch, compiled", ("torch", "jax")
PRECISIONS = "float32", "mixed_bfloat16"
# Each has its batch size and its number of steps.
WORKLOADS = {"resnet18": (512, 120), "convnet": (128, 1000)}
REHEARSAL = {"convnet": (8, 8)}
FREE = {"deterministic": False}
WAYS = {"stock": ("stock", {}), "tuned": ("tuned", {}), "tuned, not deterministic": ("tuned", FREE)}


def own_speed(workload: Workload, framework: Framework, preset: str) -> tuple[float, RunRecord]:
    """Measure the speed that a user's run would record, through the same launcher."""
    folder = Path(tempfile.mkdtemp(dir=workload.folder))
    job = workload.train_job(framework, preset, folder)
    with redirect_stdout(sys.stderr):
        run_group(job, Placement(4))
    files = RunFiles(folder)
    with files.steps.open() as file:
        rows = [row for row in csv.DictReader(file) if row["warmup"] == "0"]
    samples, seconds = (sum(float(row[name]) for row in rows) for name in ("samples", "seconds"))
    return samples / seconds, RunRecord.read(files.record)


def peer_speed(request: dict[str, Any], framework: Framework) -> float:
    environment = environment_of(framework, request["device"])
    environment.build()
    command = [environment.python, Path(__file__).with_name("fast_torch.py")]
    printed = subprocess.check_output(command, input=json.dumps(request), text=True)
    return json.loads(printed)["samples_per_s"]


def measure(job: Workload, device: str, python: Path | None) -> Iterator[tuple[str, float]]:
    frameworks = {
        name: Framework(name=name, backend=name, python=python)
        for name in FRAMEWORKS
        if not python or find_spec(name)
    }
    if "torch" in frameworks:
        request = job.for_peers() | {"device": device, "precision": job.experiment["precision"]}
        yield PEER, peer_speed(request, frameworks["torch"])
    for (name, framework), label in product(frameworks.items(), WAYS):
        preset, execution = WAYS[label]
        own = replace(job, execution=execution | {"device": device})
        speed, record = own_speed(own, framework, preset)
        print(record.machine.hardware, record.versions, record.tuning, file=sys.stderr)
        yield f"{name} {label}", speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="gpu", help="cpu rehearses")
    parser.add_argument("--python", type=Path, help="this interpreter, for its own frameworks")
    options = parser.parse_args()
    workloads = WORKLOADS if options.device == "gpu" else REHEARSAL
    columns, rows = [], dict[str, list[str]]()
    with tempfile.TemporaryDirectory(prefix="crosstrain-bench-") as scratch:
        for (name, (size, steps)), precision in product(workloads.items(), PRECISIONS):
            plain, speeds = workload(name, Path(scratch)), dict[str, float]()
            experiment = plain.experiment | {"precision": precision, "batch_size": size}
            job = replace(plain, experiment=experiment, steps=steps)
            columns.append(f"{name}, {precision}, batch {size}")
            for label, speeds[label] in measure(job, options.device, options.python):
                ratio = f" ({speeds[label] / speeds[PEER]:.2f}×)" if PEER in speeds else ""
                rows.setdefault(label, []).append(f"{speeds[label]:,.0f}{ratio}")
                print(f"{columns[-1]}: {label}: {rows[label][-1]}", flush=True)
    print(table("Samples a second", columns, rows))


if __name__ == "__main__":
    main()
