"""What the tests share: where things are, and how to run a study as a user would."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

REPOSITORY = Path(__file__).resolve().parents[2]
IMPORT_PATH = os.pathsep.join(
    filter(None, (str(REPOSITORY / "src"), str(REPOSITORY / "tests"), os.getenv("PYTHONPATH")))
)
"""For a script that runs in a framework's environment."""
TOOLS = Path(sys.executable).parent
SHARED = REPOSITORY.parent / "shared"


def shared(relative):
    """A path in the folder of real data beside the checkout. Skips the test when it is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def write_study(folder, study):
    folder.mkdir(parents=True, exist_ok=True)
    yaml = YAML()
    yaml.representer.ignore_aliases = lambda *_: True
    yaml.dump(study, folder / "study.yaml")
    return folder / "study.yaml"


def write_npz(path, train=64, test=24, shape=(8, 8, 1), classes=3, seed=0):
    """Noisy images whose brightest row gives the class away, so that a small model learns."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        labels = rng.permutation(np.arange(count) % classes)
        images = rng.integers(0, 128, (count, *shape), dtype=np.uint8)
        images[np.arange(count), labels % shape[0]] += 127
        arrays |= {f"x_{split}": images, f"y_{split}": labels}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def tiny_study(frameworks=("paddle",), seeds=(0,), layers=None, **experiment):
    """Trains on `data.npz`, as `write_npz` makes it. Paddle starts the faster."""
    layers = layers or [
        {"conv": {"filters": 4, "kernel": 3}},
        "relu",
        {"max_pool": {"size": 2}},
        "flatten",
        {"dense": {"units": "classes"}},
    ]
    base = {
        "dataset": "toy",
        "model": "net",
        "optimizer": {"name": "adam", "lr": 0.01},
        "batch_size": 16,
        "epochs": 2,
    }
    return {
        "name": "tiny",
        "frameworks": list(frameworks),
        "seeds": list(seeds),
        "timing": False,
        "datasets": {"toy": {"npz": "data.npz"}},
        "models": {"net": {"layers": layers}},
        "experiments": {"base": base | experiment},
    }


def run(command, *, cwd, succeeds=True, **options):
    """Run a command and return it, with all that it printed in `.stdout`."""
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=options.pop("timeout", 1200),
        **options,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-6000:]
    return done


def snakemake_command(folder, *options):
    study = ["--directory", folder, "--configfile", folder / "study.yaml"]
    return [str(part) for part in (TOOLS / "snakemake", *study, "--cores", "2", *options)]


def snakemake(folder, *options, **how):
    return run(snakemake_command(folder, *options), cwd=REPOSITORY, **how)


def crosstrain(*arguments, cwd, **how):
    return run([TOOLS / "crosstrain", *arguments], cwd=cwd, **how)


def without_figures(text):
    """Versions, and errors on random weights, differ from machine to machine."""
    return " ".join(re.sub(r"\d[\w.+-]*", "0", text).split())


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def copy_repository(target):
    """The working tree without what git ignores, as a new clone would have it."""
    listed = run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=REPOSITORY
    )
    for name in filter(None, listed.stdout.split("\0")):
        if (REPOSITORY / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, target / name)
    return target


def trained(output):
    """The runs that trained an epoch, from what an invocation printed."""
    return set(re.findall(r"(?m)^(.+/seed\d+): epoch ", output))
