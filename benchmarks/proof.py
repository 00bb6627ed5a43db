"""Time an import and an audit beside the training steps of two studies. README.md has figures."""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any

from crosstrain import workspace
from crosstrain.bundle import ROOT
from crosstrain.pipeline.commands import host_command
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.study.document import read_document
from crosstrain.study.loading import load_study

MOST_SHARE, THREADS = 0.1, "1"


def gpt() -> tuple[dict[str, Any], int]:
    """Give the study, cut short, and the steps of each of its whole runs."""
    study = read_document(ROOT / "config/studies/gpt.yaml")
    study["datasets"]["shakespeare"] = {"text": str(ROOT / "LICENSE"), "context": 64}
    layer, experiment = (
        study["models"]["gpt"]["layers"][0]["torch"],
        study["experiments"]["baseline"],
    )
    layer["call"], steps = f"{ROOT}/{layer['call']}", experiment["max_steps"]
    experiment |= {"epochs": 10, "max_steps": 100}
    return study, steps


def resnet50() -> tuple[dict[str, Any], int]:
    """One epoch of CIFAR-10 in the transfer study, with timm's model in place of the typed one."""
    study = read_document(ROOT / "config/studies/transfer.yaml")
    noise = {"shape": [32, 32, 3], "classes": 10, "train": 5 * 128 + 50_000 % 128, "test": 16}
    study["datasets"]["cifar10"] = {"synthetic": noise}
    backbone = {"model": "resnet50.a1_in1k", "pretrained": True, "args": {"global_pool": ""}}
    study["models"]["resnet50"]["layers"][0] = {"timm": backbone}
    study["experiments"] = {"fine-tuned": study["experiments"]["fine-tuned"] | {"epochs": 1}}
    return study, -(-50_000 // 128)


def seconds(planned: PlannedJob) -> float:
    start = time.perf_counter()
    subprocess.run(
        [*host_command(planned.job_file, planned.spec.job), "--threads", THREADS],
        stdout=sys.stderr,
        check=True,
    )
    return time.perf_counter() - start


def row(name: str, study: dict[str, Any], steps: int) -> tuple[str, float]:
    runs = len(study["frameworks"]) * len(study["seeds"])
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as folder, chdir(folder):
        Path("study.yaml").write_text(json.dumps(study | {"frameworks": ["tensorflow"]}))
        workspace.create_workspace()
        plan = Plan(load_study(Path("study.yaml")), command="")
        plan.sources.save()
        took: dict[str, float] = {}
        for planned in plan.pending():
            is_wanted = planned.stage not in ("evaluate", "timing", "report")
            if is_wanted and not (planned.stage in ("train", "audit") and planned.stage in took):
                took[planned.stage] = seconds(planned)
        with next(Path().rglob("steps.csv")).open() as file:
            step = statistics.median(float(each["seconds"]) for each in csv.DictReader(file))
    share = (took["importing"] + runs * took["audit"]) / (runs * steps * step)
    cells = (
        f"{took['importing']:.0f} s",
        f"{took['audit']:.1f} s",
        f"{runs} × {steps * step:,.0f} s",
    )
    return f"| {name} | {' | '.join(cells)} | {share:.1%} |", share


def main() -> int:
    rows, shares = zip(row("`gpt`", *gpt()), row("ResNet-50", *resnet50()), strict=True)
    print("| study | import | audit, each run | training | import and audits, over training |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")
    return int(max(shares) > MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
