"""Run the reference workloads at a size that suits two cores, and check what they reach.

docs/workloads.md has the figures. Runs resume, so this can be stopped and started again.
"""

import argparse
import csv
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from crosstrain.bundle import ROOT
from crosstrain.results.layout import Results
from crosstrain.results.records import as_written
from crosstrain.sections import respelled
from crosstrain.study.document import read_document
from crosstrain.study.loading import load_study


@dataclass(frozen=True)
class Check:
    study: str
    experiment: str
    parameters: int
    accuracy: float | None
    """The least that each framework must reach. None where the loss need only fall."""
    changes: dict[str, Any] = field(default_factory=dict)


RESNET50 = 23_528_522
CHECKS = (
    Check("pool-cnn", "baseline", 33_580, 0.986),
    Check("convnet", "baseline", 836_522, 0.986, {"epochs": 3}),
    Check("lenet", "baseline", 3_274_634, 0.982, {"epochs": 3}),
    Check("simplecnn", "cifar10", 2_210_112, 0.56),
    Check("transfer", "frozen", RESNET50, 0.50),
    Check("transfer", "frozen-bilinear", RESNET50, 0.76),
    Check("transfer", "fine-tuned", RESNET50, None, {"batch_size": 32, "max_steps": 20}),
)


def write_study(check: Check, options: argparse.Namespace) -> tuple[Path, Results]:
    file = ROOT / "config" / "studies" / f"{check.study}.yaml"
    (setup,) = (each for each in load_study(file).setups if each.name == check.experiment)
    experiment = as_written(setup.experiment) | check.changes
    experiment["execution"]["threads"] = options.threads
    if setup.dataset.tfds == "mnist":
        offline = {"manual_dir": str(options.mnist.resolve())} if options.mnist.exists() else {}
        dataset: dict[str, Any] = {"tfds": "mnist", **offline}
    else:
        dataset = {"folder": str(options.images.resolve())}
        if check.accuracy is None:
            dataset["limit"] = {"test": 100}
    name = check.study if check.study != "transfer" else f"transfer-{check.experiment}"
    study = read_document(file) | {
        "name": name,
        "frameworks": options.frameworks,
        "seeds": options.seeds,
        "timing": False,
        "datasets": {setup.experiment.dataset: dataset},
        "experiments": {check.experiment: experiment},
    }
    options.directory.mkdir(parents=True, exist_ok=True)
    path = options.directory.resolve() / f"{name}.yaml"
    YAML().dump(respelled(study, as_text=False), path)
    return path, Results(options.directory / Results.of(name).folder)


def run_study(file: Path, cores: str) -> subprocess.CompletedProcess[bytes]:
    snakemake = Path(sys.executable).with_name("snakemake")
    where = ["--directory", str(file.parent), "--configfile", str(file)]
    return subprocess.run([snakemake, *where, "--cores", cores], cwd=ROOT, check=False)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def judge(check: Check, results: Results) -> list[tuple[bool, str]]:
    verdicts = []
    for row in read_rows(results.runs_table):
        if check.accuracy is None:
            steps = read_rows(
                results.run(check.experiment, row["framework"], int(row["seed"])).steps
            )
            first, last = (
                sum(float(s["loss"]) for s in part) / 5 for part in (steps[:5], steps[-5:])
            )
            reached, figure = last < first, f"loss {first:.3f} -> {last:.3f}"
        else:
            accuracy = float(row["accuracy"] or 0)
            reached = accuracy >= check.accuracy
            figure = f"accuracy {accuracy:.4f} (at least {check.accuracy})"
        run = f"{check.study} {check.experiment} {row['framework']} seed {row['seed']}"
        passed = reached and int(row["parameters"]) == check.parameters
        verdicts.append((passed, f"{run}: {figure}, {int(row['parameters']):,} parameters"))
    return verdicts


def main() -> int:
    data = ROOT.parent / "shared" / "data"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of studies or experiments; default: all")
    parser.add_argument("--mnist", type=Path, default=data / "mnist", help="else it is downloaded")
    parser.add_argument(
        "--images",
        type=Path,
        default=data / "cifar10-jpeg-subset.tar.xz",
        help="CIFAR-10 as an image folder or archive: 1,000 training and 200 test images a class",
    )
    parser.add_argument("--frameworks", nargs="+", default=["tensorflow", "paddle"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cores", default="all")
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    parser.add_argument("--directory", type=Path, default=Path("results/workloads"))
    options = parser.parse_args()

    verdicts = []
    for check in CHECKS:
        if options.only and not {check.study, check.experiment} & set(options.only):
            continue
        file, results = write_study(check, options)
        done = run_study(file, options.cores)
        verdicts += [(False, f"{file.stem} failed")] if done.returncode else judge(check, results)
    for passed, line in verdicts:
        print("ok    " if passed else "MISSED", line)
    return 0 if verdicts and all(passed for passed, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
