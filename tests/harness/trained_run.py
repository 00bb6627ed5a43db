"""One small trained run, with every kind of layer, for the tests of what uses a trained model."""

import csv
import io
import subprocess

import numpy as np
from PIL import Image

from crosstrain.environments.virtual import Environment
from harness.support import TOOLS, snakemake, tiny_study, write_study

CLASSES = ("=1+1", "cat, tabby", "猫")
RUN = "results/tiny/runs/base/paddle/seed0"
EVERY_LAYER = [
    {"conv": {"filters": 4, "kernel": 3, "stride": 2, "padding": "same"}},
    "batch_norm",
    "relu",
    {"max_pool": {"size": 3, "stride": 1, "padding": 1}},
    {
        "residual": {
            "layers": [
                {"conv": {"filters": 8, "kernel": 3, "padding": 1, "groups": "depthwise"}},
                "relu6",
            ],
            "shortcut": [{"conv": {"filters": 8, "kernel": 1, "groups": 2, "bias": False}}],
        }
    },
    {"avg_pool": {"size": 2, "padding": "same"}},
    {
        "residual": {
            "layers": ["flatten", {"dropout": {"rate": 0.2}}, {"dense": {"units": 8}}],
            "shortcut": ["global_avg_pool"],
        }
    },
    {"batch_norm": {"momentum": 0.5}},
    {"dense": {"units": "classes"}},
]


def write_photos(folder, counts, seed, classes=CLASSES):
    """Of many sizes, each tinted a little in its class's channel."""
    rng = np.random.default_rng(seed)
    for label, (name, count) in enumerate(zip(classes, counts, strict=True)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 160, (*rng.integers(12, 30, 2), 3), dtype=np.uint8)
            pixels[..., label] += rng.integers(0, 60, dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number:02d}.png")


def train(folder):
    write_photos(folder / "photos/train", (16, 16, 16), seed=0)
    write_photos(folder / "photos/test", (9, 6, 4), seed=1)
    study = tiny_study(
        layers=EVERY_LAYER,
        epochs=3,
        input={"mean": [0.3, 0.4, 0.5], "std": [0.2, 0.3, 0.25], "size": [14, 9]},
    )
    study["datasets"]["toy"] = {
        "folder": "photos",
        "size": [10, 12],
        "fit": "crop",
        "split": {"validation": 0.125},
    }
    write_study(folder, study)
    snakemake(folder, "--until", "evaluate")


def python_of(name):
    """An environment's interpreter, which has that lock's packages and none of crosstrain."""
    environment = Environment.bundled(name)
    environment.build()
    return environment.python


def command(*arguments, cwd, succeeds=True):
    """Unlike `support.crosstrain`, this keeps stdout and stderr apart."""
    done = subprocess.run(
        [TOOLS / "crosstrain", *map(str, arguments)],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=1200,
    )
    assert (done.returncode == 0) == succeeds, done.stderr[-6000:]
    return done


def probabilities_in(text, classes):
    """From the CSV of `predict --top`: for each input, a probability for each class."""
    found = {}
    for row in csv.DictReader(io.StringIO(text)):
        found.setdefault(row["input"], {})[row["class"].removeprefix("'")] = row["probability"]
    return {name: np.array([float(row[each]) for each in classes]) for name, row in found.items()}
