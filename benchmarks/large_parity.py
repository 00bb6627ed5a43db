"""Import and check a large language model, and give each job's peak memory.

README.md has the figures. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from crosstrain import workspace
from crosstrain.bundle import BACKENDS, ROOT
from crosstrain.pipeline.commands import host_command
from crosstrain.pipeline.plan import Plan
from crosstrain.results.records import ParityRecord
from crosstrain.study.loading import load_study

MODEL, MOST_GB = "distilbert/distilgpt2", 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", default=list(reversed(BACKENDS)))
    parser.add_argument("--threads", default="2")
    options, peaks = parser.parse_args(), []
    text = {"text": str(ROOT / "LICENSE"), "tokenizer": MODEL, "context": 64}
    experiment = {"dataset": "text", "model": "gpt2", "batch_size": 4, "epochs": 1}
    study = {
        "name": "large",
        "frameworks": options.frameworks,
        "seeds": [0],
        "datasets": {"text": text},
        "models": {
            "gpt2": {"layers": [{"huggingface": {"model": MODEL, "head": "language_model"}}]}
        },
        "experiments": {
            "tuned": experiment | {"optimizer": {"name": "adamw", "lr": 1e-4, "clip_norm": 1}}
        },
    }
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as folder, chdir(folder):
        Path("study.yaml").write_text(json.dumps(study))
        workspace.create_workspace()
        plan = Plan(load_study(Path("study.yaml")), command="")
        plan.sources.save()
        for planned in plan.pending():
            if planned.stage in ("train", "evaluate", "timing", "report"):
                continue
            start = time.perf_counter()
            job = subprocess.Popen(
                [*host_command(planned.job_file, planned.spec.job), "--threads", options.threads]
            )
            _, status, usage = os.wait4(job.pid, 0)
            peaks.append(usage.ru_maxrss * 1024 / 1e9)
            print(f"{planned.spec.title}: {peaks[-1]:.1f} GB, {time.perf_counter() - start:.0f} s")
            if status:
                return 1
        outcomes = {ParityRecord.read(each).outcome for each in Path().rglob("parity.json")}
    return int(outcomes != {"holds"} or max(peaks) > MOST_GB)


if __name__ == "__main__":
    sys.exit(main())
