"""Prepare ten times the examples of a dataset's own code: memory may grow by 1.3 times at most.

README.md has the figures. Needs Linux.
"""

import argparse
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from data_scale import measure

from crosstrain import workspace
from crosstrain.pipeline.plan import Plan
from crosstrain.study.loading import load_study

MOST_MEMORY = 1.3
_GENERATOR = """
import numpy as np

def examples(count):
    return ((np.full((1 + n % 8, 24), n / count), n % 10) for n in range(count))
"""
_LOADER = """
import torch

class Noise(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 8, 8), index % 10

def examples(count):
    return torch.utils.data.DataLoader(Noise(count), batch_size=64, shuffle=True)
"""
_PIPELINE = """
import tensorflow as tf

def examples(count):
    pairs = tf.data.Dataset.range(count).map(lambda n: (tf.fill((8, 8, 3), n / count), n % 10))
    return pairs.shuffle(1000).batch(64)
"""
SOURCES = {
    "generator": (_GENERATOR, {"pad": {"input": 0}}),
    "torch": (_LOADER, {"draws": 2}),
    "tf.data": (_PIPELINE, {}),
}


def anonymous_mb(source: str, count: int) -> float:
    code, options = SOURCES[source]
    experiment = {"dataset": "own", "model": "tiny", "optimizer": {"name": "sgd", "lr": 0.01}}
    study = {
        "name": "scale",
        "frameworks": ["paddle"],
        "seeds": [0],
        "datasets": {"own": {"call": "data.py:examples", "args": {"count": count}} | options},
        "models": {"tiny": {"layers": ["flatten", {"dense": {"units": "classes"}}]}},
        "experiments": {"once": experiment | {"batch_size": 128, "epochs": 1}},
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("data.py").write_text(code)
        Path("study.yaml").write_text(json.dumps(study))
        workspace.create_workspace()
        tasks = Plan(load_study(Path("study.yaml")), command="").pending()
        return measure(next(t.job_file for t in tasks if t.stage == "prepare"), 1).anonymous_mb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=30_000, help="the smaller of the two sizes")
    parser.add_argument("--sources", nargs="*", choices=SOURCES, default=list(SOURCES))
    options = parser.parse_args()
    print(f"{options.examples:,} -> {10 * options.examples:,} examples", flush=True)
    ratios = []
    for source in options.sources:
        few, many = (anonymous_mb(source, times * options.examples) for times in (1, 10))
        ratios.append(many / few)
        print(f"{source:10} anonymous {few:.1f} -> {many:.1f} MB ({ratios[-1]:.2f}x)", flush=True)
    return 0 if max(ratios) <= MOST_MEMORY else 1


if __name__ == "__main__":
    sys.exit(main())
