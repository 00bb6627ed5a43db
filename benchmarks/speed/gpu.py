"""Time `tuned` on a GPU beside hand-written compiled PyTorch. docs/gpus.md gives the method."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jobs import Workload, workload
from tables import table

from crosstrain.backends import load_info
from crosstrain.bundle import BACKENDS
from crosstrain.environments.interpreter import environment_of
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.study.schema import Framework

PEER = "hand-written PyTorch, compiled"
# Each has its precision, its batch size and its number of steps.
WORKLOADS = {"convnet": ("float32", 128, 1500), "resnet18": ("mixed_bfloat16", 512, 250)}
REHEARSAL = {"convnet": ("float32", 8, 8)}
WAYS = {
    "": {},
    ", deterministic: false": {"deterministic": False},
    ", deterministic: false, compile": {"deterministic": False, "compile": True},
}


def own_speed(workload: Workload, framework: Framework) -> tuple[float, RunRecord]:
    """Measure the speed that a user's run would record, through the same launcher."""
    folder = Path(tempfile.mkdtemp(dir=workload.folder))
    job = workload.train_job(framework, "tuned", folder)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="gpu", help="cpu rehearses")
    parser.add_argument("--python", type=Path, help="this interpreter, for its own frameworks")
    options = parser.parse_args()
    frameworks = {
        name: Framework(name=name, backend=name, python=options.python)
        for name in BACKENDS
        if not options.python or find_spec(name)
    }
    workloads = WORKLOADS if options.device == "gpu" else REHEARSAL
    rows: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory(prefix="crosstrain-bench-") as scratch:
        for name, (precision, size, steps) in workloads.items():
            plain = workload(name, Path(scratch))
            experiment = plain.experiment | {"precision": precision, "batch_size": size}
            plain = replace(plain, experiment=experiment, steps=steps)
            speeds = {}
            if "torch" in frameworks:
                request = plain.for_peers() | {
                    "device": options.device,
                    "precision": precision,
                }
                speeds[PEER] = peer_speed(request, frameworks["torch"])
            for backend, framework in frameworks.items():
                for label, execution in WAYS.items():
                    own = replace(plain, execution=execution | {"device": options.device})
                    refused = load_info(backend).refusal(own.config().experiment, options.device)
                    if not refused and not (backend == "jax" and "compile" in execution):
                        speeds[backend + label], record = own_speed(own, framework)
                        print(record.versions, record.tuning, file=sys.stderr)
            for label, speed in speeds.items():
                ratio = f" ({speed / speeds[PEER]:.2f}×)" if PEER in speeds else ""
                rows.setdefault(label, []).append(f"{speed:,.0f}{ratio}")
    columns = [
        f"{name}, {precision}, batch {size}" for name, (precision, size, _) in workloads.items()
    ]
    print(table(f"samples a second on {record.machine.hardware}", columns, rows))


if __name__ == "__main__":
    main()
