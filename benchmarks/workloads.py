"""Run the reference workloads at a size that suits two cores, and check what they reach.

README.md has the figures. Runs resume, so this can be stopped and started again.
"""

import argparse
import csv
import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from crosstrain.bundle import ROOT
from crosstrain.data.sources import downloads
from crosstrain.environments.virtual import Environment
from crosstrain.files import sha256_of
from crosstrain.graph.graph import Graph
from crosstrain.models.model import imported_layers
from crosstrain.models.weights import initial_value
from crosstrain.results.layout import Results
from crosstrain.results.records import RunRecord, as_written
from crosstrain.sections import respelled
from crosstrain.study.datasets import Dataset
from crosstrain.study.document import read_document
from crosstrain.study.loading import load_study
from crosstrain.training.batches import example_order


@dataclass(frozen=True)
class Check:
    study: str
    experiment: str
    parameters: int
    accuracy: float | None = None
    """The least that each framework must reach. With no target, the loss need only fall."""
    changes: dict[str, Any] = field(default_factory=dict)
    loss: float | None = None
    """The most that each framework's test loss may be."""
    limit: dict[str, int] = field(default_factory=dict)
    peer: str | None = None
    """A plain PyTorch script. All runs must be within a point of it and each other."""


RESNET50, MINILM, DINOV2 = 23_528_522, 22_595_021, 22_060_042
BRIEFLY = {"batch_size": 16, "max_steps": 20}
CHECKS = (
    Check("pool-cnn", "baseline", 33_580, 0.986),
    Check("convnet", "baseline", 836_522, 0.986, {"epochs": 3}),
    Check("lenet", "baseline", 3_274_634, 0.982, {"epochs": 3}),
    Check("simplecnn", "cifar10", 2_210_112, 0.56),
    Check("transfer", "frozen", RESNET50, 0.50),
    Check("transfer", "frozen-bilinear", RESNET50, 0.76),
    Check(
        "transfer", "fine-tuned", RESNET50, None, BRIEFLY | {"batch_size": 32}, limit={"test": 100}
    ),
    Check("gpt", "baseline", 804_096, loss=1.95),
    Check("intents", "frozen", MINILM, 0.915),
    Check("intents", "fine-tuned", MINILM, None, BRIEFLY, limit={"train": 320, "test": 80}),
    Check("vit", "frozen", DINOV2, limit={"train": 2000, "test": 1000}, peer="plain_vit.py"),
    Check("vit", "fine-tuned", DINOV2, None, BRIEFLY, limit={"train": 320, "test": 32}),
)


def write_study(check: Check, options: argparse.Namespace) -> tuple[Path, Results]:
    file = ROOT / "config" / "studies" / f"{check.study}.yaml"
    (config,) = (each for each in load_study(file).configs if each.name == check.experiment)
    document, experiment = read_document(file), as_written(config.experiment) | check.changes
    experiment["execution"]["threads"] = options.threads
    if config.dataset.tfds == "mnist":
        offline = {"manual_dir": str(options.mnist.resolve())} if options.mnist.exists() else {}
        dataset: dict[str, Any] = {"tfds": "mnist", **offline}
    elif config.dataset.tfds:
        dataset = {"folder": str(options.images.resolve())}
    else:
        dataset = document["datasets"][config.experiment.dataset]
        supply_downloads(config.dataset, options.files)
    dataset |= {"limit": check.limit}
    has_several = sum(each.study == check.study for each in CHECKS) > 1
    name = f"{check.study}-{check.experiment}" if has_several else check.study
    # It runs from another folder than the checkout.
    models = json.dumps(document["models"]).replace("config/studies/", f"{file.parent}/")
    study = document | {
        "name": name,
        "frameworks": options.frameworks or document["frameworks"],
        "models": json.loads(models),
        "seeds": options.seeds,
        "timing": False,
        "datasets": {config.experiment.dataset: dataset},
        "experiments": {check.experiment: experiment},
    }
    options.directory.mkdir(parents=True, exist_ok=True)
    path = options.directory.resolve() / f"{name}.yaml"
    YAML().dump(respelled(study, as_text=False), path)
    return path, Results(options.directory / Results.of(name).folder)


def supply_downloads(dataset: Dataset, folder: Path) -> None:
    """Put local copies into the cache, where there are any with the study's checksums."""
    files = [each for pattern in ("*.txt", "*/*.csv") for each in folder.glob(pattern)]
    copies = {sha256_of(each): each for each in files}
    for part in (each for each in dataset.parts.values() if each.sha256 in copies):
        downloads.fetch(part.model_copy(update={part.source: copies[part.sha256]}))


def peer_accuracy(script: str, results: Results) -> float:
    record = RunRecord.read(next(results.folder.rglob("run.json")))
    (layer,) = imported_layers(record.config.model).values()
    weight = initial_value(Graph.from_json(record.graph).parameters["dense1.weight"], record.seed)
    epochs, count = range(record.config.experiment.epochs), record.dataset.count("train")
    orders = np.int64([example_order(count, record.seed, epoch) for epoch in epochs])
    np.savez(given := results.folder / "peer.npz", weight=weight, orders=orders)
    arguments = [results.data(record.keys.data), layer.hub_model.folder, given]
    command = [Environment.bundled("torch-import").python, Path(__file__).with_name(script)]
    return float(subprocess.check_output([*command, *arguments]))


def run_study(file: Path, cores: str) -> subprocess.CompletedProcess[bytes]:
    snakemake = Path(sys.executable).with_name("snakemake")
    where = ["--directory", str(file.parent), "--configfile", str(file)]
    return subprocess.run([snakemake, *where, "--cores", cores], cwd=ROOT, check=False)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def judge(check: Check, results: Results) -> list[tuple[bool, str]]:
    verdicts, rows = [], read_rows(results.runs_table)
    peer = check.peer and peer_accuracy(check.peer, results)
    for row in rows:
        if peer:
            others = [peer, *(float(each["accuracy"] or 0) for each in rows)]
            reached = max(others) - min(others) <= 0.01 + 1e-9
            figure = f"accuracy {float(row['accuracy'] or 0):.4f} (plain PyTorch {peer:.4f})"
        elif check.loss:
            loss = float(row["test_loss"] or "inf")
            reached, figure = loss <= check.loss, f"loss {loss:.4f} (at most {check.loss})"
        elif check.accuracy is None:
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
    parser.add_argument(
        "--files", type=Path, default=data, help="copies of the texts; else they are downloaded"
    )
    parser.add_argument("--frameworks", nargs="+", help="default: each study's own")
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
