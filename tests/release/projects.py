"""Unpack the folders that the release wrote, run them, and hold runs to the release's numbers."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
from harness.support import crosstrain, read_rows, write_study
from ruamel.yaml import YAML
from safetensors.numpy import load_file

HERE = Path(__file__).parent
RESULTS = "results/old"
RUNS = f"{RESULTS}/runs"


def unpack(name, parent, version="0.1"):
    with tarfile.open(HERE / f"fixtures-{version}.tar.xz") as archive:
        members = [each for each in archive if each.name.partition("/")[0] == name]
        archive.extractall(parent, members, filter="data")
    return parent / name


def read_json(path):
    return json.loads(path.read_text())


def keep_experiments(project, *names):
    study = YAML().load(project / "study.yaml")
    study["experiments"] = {name: study["experiments"][name] for name in names}
    write_study(project, study)


def run_study(project, *options):
    """Verbose, so that each epoch is printed."""
    return crosstrain(
        "run", "study.yaml", "--cores", "2", "--verbose", *options, cwd=project
    ).stdout


def epochs_trained(output):
    """The epochs that an invocation printed for each run."""
    found = {}
    for name, epoch in re.findall(r"(?m)^(.+/seed\d+): epoch (\d+)/", output):
        found.setdefault(name, []).append(int(epoch))
    return found


def files_of(project, *experiments):
    """The bytes of every file in these experiments' runs and checkpoints."""
    files = {
        file.relative_to(project): file.read_bytes()
        for part in ("runs", "checkpoints")
        for experiment in experiments
        for file in (project / RESULTS / part / experiment).rglob("*")
        if file.is_file()
    }
    assert files
    return files


def changed(files, project):
    """Those of `files_of` that are now gone or different."""
    return sorted(
        str(name)
        for name, content in files.items()
        if not (project / name).is_file() or (project / name).read_bytes() != content
    )


def losses(run):
    return [float(row["loss"]) for row in read_rows(run / "steps.csv")]


def assert_same_training(run, expected):
    """The tolerances are those of the reference traces."""
    np.testing.assert_allclose(losses(run), losses(expected), rtol=1e-5)
    weights, theirs = (load_file(each / "model.safetensors") for each in (run, expected))
    assert weights.keys() == theirs.keys()
    for name, value in weights.items():
        np.testing.assert_allclose(value, theirs[name], rtol=0, atol=5e-5, err_msg=name)
