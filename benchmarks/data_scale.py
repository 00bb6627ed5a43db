"""Prepare and train on ten times the data: time must grow linearly, and the heap must not.

Also times wide tables, and the check of an unchanged folder. README.md has the figures.
Needs Linux.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from crosstrain import workspace
from crosstrain.bundle import ROOT
from crosstrain.data.digests import SETTLED_NS, Digests
from crosstrain.data.prepare import prepare
from crosstrain.pipeline.plan import Plan
from crosstrain.study.datasets import Dataset
from crosstrain.study.loading import load_study

CLASSES, SIDE, DISTINCT = 10, 8, 1000
MOST_MEMORY = 1.2
MOST_TIME_PER_IMAGE = 1.2
MOST_SECONDS_TO_CHECK = 5
MOST_TIME_PER_COLUMN = 3  # for ten times the columns, where a quadratic reader would take 10
TEXT_MEGABYTES = 10
_TO_TRAIN = ("environment", "model", "check", "train")


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    anonymous_mb: float
    """The peak of the job's largest process. A sum would hide growth among the idle ones."""


def write_arrays(path: Path, count: int) -> None:
    images = np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)
    np.savez(path, x_train=images, y_train=np.arange(count) % CLASSES)


def write_folder(root: Path, count: int) -> None:
    """Hard links to a few PNGs: each is opened and decoded, but they take no room."""
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (root / str(label)).mkdir(parents=True)
    for number in range(count):
        path = root / f"{number % CLASSES}/{number:07}.png"
        if number < DISTINCT:
            image = Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
            image.save(file := io.BytesIO(), "PNG")
            path.write_bytes(file.getvalue())
        else:
            path.hardlink_to(root / f"{number % CLASSES}/{number % DISTINCT:07}.png")


def write_parquet(path: Path, count: int) -> None:
    """Write one group of rows, which a careless reader would hold whole."""
    rng, images = np.random.default_rng(0), []
    for _ in range(DISTINCT):
        image = Image.fromarray(rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8))
        image.save(file := io.BytesIO(), "PNG")
        images.append({"bytes": file.getvalue(), "path": None})
    numbers = np.arange(count)
    columns = {"image": pyarrow.array(images).take(numbers % DISTINCT), "label": numbers % CLASSES}
    parquet.write_table(pyarrow.table(columns), path, row_group_size=count, use_dictionary=False)


def write_text(path: Path, megabytes: int) -> None:
    words, rng = (ROOT / "LICENSE").read_text().split(" "), np.random.default_rng(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write(" ".join(rng.choice(words, 1000)))


SOURCES = {
    "npz": ({"npz": "data.npz"}, write_arrays),
    "folder": ({"folder": "images"}, write_folder),
    "parquet": ({"parquet": "data.parquet"}, write_parquet),
    "characters": ({"text": "text.txt", "context": 64}, write_text),
    "subwords": (
        {"text": "text.txt", "context": 64, "tokenizer": "distilbert/distilgpt2"},
        write_text,
    ),
}


def anonymous_kb(process: int) -> int:
    """The most that this process or one below it holds, mapped files apart."""
    found = [0]
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process}/status").read_text()
        found.append(int(status.partition("RssAnon:")[2].split()[0]))
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            found += [anonymous_kb(int(child)) for child in children.read_text().split()]
    return max(found)


def measure(job_file: Path, threads: int) -> Cost:
    command = [sys.executable, "-m", "crosstrain", "stage", str(job_file), f"--threads={threads}"]
    started, before, peak = time.perf_counter(), os.times(), 0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as job:
            while job.poll() is None:
                peak = max(peak, anonymous_kb(job.pid))
                time.sleep(0.02)
        if job.returncode:
            log.seek(0)
            sys.exit(log.read())
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return Cost(time.perf_counter() - started, cpu, peak / 1024)


def run_study(source: str, count: int, framework: str, threads: int) -> dict[str, Cost]:
    """The workflow's own jobs, one at a time, up to and including training."""
    dataset, write = SOURCES[source]
    study = {
        "name": "scale",
        "frameworks": [framework],
        "seeds": [0],
        "datasets": {"noise": dataset},
        "models": {"tiny": {"layers": ["flatten", {"dense": {"units": "classes"}}]}},
        "experiments": {
            "once": {
                "dataset": "noise",
                "model": "tiny",
                "optimizer": {"name": "sgd", "lr": 0.01},
                "batch_size": 128,
                "epochs": 1,
                "execution": {"threads": 1},
            }
        },
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write(Path(next(iter(dataset.values()))), count)
        Path("study.yaml").write_text(json.dumps(study))
        workspace.create_workspace()
        tasks = Plan(load_study(Path("study.yaml")), command="").pending()
        # Text is only prepared, since this model takes none.
        stages = ("download", "prepare", *(() if "text" in dataset else _TO_TRAIN))
        return {t.stage: measure(t.job_file, threads) for t in tasks if t.stage in stages}


def compare(source: str, small: int, framework: str, threads: int) -> bool:
    small = TEXT_MEGABYTES if "text" in SOURCES[source][0] else small
    few, many = (run_study(source, count, framework, threads) for count in (small, 10 * small))
    holds = True
    for stage in filter(few.__contains__, ("prepare", "train")):
        a, b = few[stage], many[stage]
        cpu, memory = b.cpu_s / a.cpu_s, b.anonymous_mb / a.anonymous_mb
        ok = cpu <= 10 * MOST_TIME_PER_IMAGE and memory <= MOST_MEMORY
        print(
            f"{source:10} {stage:7}  wall {a.wall_s:.1f} -> {b.wall_s:.1f} s  "
            f"CPU {a.cpu_s:.1f} -> {b.cpu_s:.1f} s ({cpu:.1f}x)  "
            f"anonymous {a.anonymous_mb:.1f} -> {b.anonymous_mb:.1f} MB ({memory:.2f}x)  "
            f"{'ok' if ok else 'FAILED'}",
            flush=True,
        )
        holds &= ok
    return holds


def seconds_to_prepare(source: str, width: int) -> float:
    names = [f"f{n}" for n in range(width)]
    rows = [dict.fromkeys(names, f"{n + 1}.125") | {"label": str(n % 2)} for n in range(4)]
    lines = {
        "csv": [",".join(rows[0]), *(",".join(row.values()) for row in rows)],
        "jsonl": [json.dumps(row) for row in rows],
    }
    files = dict.fromkeys(["train", "test"], f"table.{source}")
    dataset = Dataset.model_validate({source: files, "columns": {"features": names}})
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        Path(files["train"]).write_text("\n".join(lines[source]))
        started = time.process_time()
        prepare(dataset, Path("prepared"))
        return time.process_time() - started


def compare_widths(source: str) -> bool:
    narrow, wide = (min(seconds_to_prepare(source, w) for _ in range(3)) for w in (1000, 10_000))
    ok = wide / narrow <= 10 * MOST_TIME_PER_COLUMN
    print(
        f"{source:10} 1,000 -> 10,000 columns  CPU {narrow:.2f} -> {wide:.2f} s "
        f"({wide / narrow:.1f}x)  {'ok' if ok else 'FAILED'}"
    )
    return ok


def check_unchanged(count: int) -> bool:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_folder(Path("images"), count)
        time.sleep(SETTLED_NS / 1e9)
        for state in ("new", "unchanged"):
            started, cpu_started = time.perf_counter(), time.process_time()
            digests = Digests(Path("memo.json"))
            digests.of_source(Dataset(folder=Path("images")))
            digests.save()
            wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
            print(f"checking {count:,} {state} files: wall {wall:.1f} s, CPU {cpu:.1f} s")
    return cpu <= MOST_SECONDS_TO_CHECK


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60_000, help="the smaller of the two sizes")
    parser.add_argument("--sources", nargs="*", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--framework", choices=["tensorflow", "paddle"], default="paddle")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(f"{options.images:,} -> {10 * options.images:,} images of {SIDE}x{SIDE}x3", flush=True)
    results = [
        compare(s, options.images, options.framework, options.threads) for s in options.sources
    ]
    results += [check_unchanged(100_000)] if "folder" in options.sources else []
    results += [compare_widths(source) for source in ("csv", "jsonl")]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
