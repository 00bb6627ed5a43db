"""Hold the workloads with their own data and loss, in every framework, to a plain loop."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML
from workloads import read_rows, run_study

from crosstrain.bundle import ROOT
from crosstrain.environments.virtual import Environment
from crosstrain.models.model import imported_layers
from crosstrain.results.layout import Results
from crosstrain.results.records import RunRecord
from crosstrain.sections import respelled
from crosstrain.study.document import read_document
from crosstrain.training.batches import example_order

SEEDS, FIRST_STEPS, TOLERANCE = (0, 1, 2), 20, 1e-4
NAMES = ["segment", "clicks", "translate", "transcribe", "molecules"]
_ENVIRONMENTS = {
    "torch": "torch-import",
    "keras": "tensorflow",
    "paddle": "paddle",
    "flax": "jax-import",
}


def write_study(name: str, options: argparse.Namespace) -> Path:
    document = respelled(read_document(ROOT / f"config/studies/{name}.yaml"), as_text=False)
    text = json.dumps(document).replace("config/studies/", f"{ROOT}/config/studies/")
    study = json.loads(text.replace("data/mnist", str(options.mnist.resolve())))
    study["experiments"]["baseline"]["execution"] = {"threads": 1}
    options.directory.mkdir(parents=True, exist_ok=True)
    path = options.directory.resolve() / f"{name}.yaml"
    YAML().dump(study | {"seeds": [SEEDS[0]], "timing": False}, path)
    return path


def plain_run(name: str, record: RunRecord, seed: int, folder: Path) -> tuple[list[float], float]:
    experiment, (layer,) = record.config.experiment, imported_layers(record.config.model).values()
    orders = [
        example_order(record.dataset.count("train"), seed, n) for n in range(experiment.epochs)
    ]
    np.save(file := folder / "orders.npy", orders)
    settings = {
        "data": record.config.dataset.args,
        "model": layer.args,
        "seed": seed,
        "batch_size": experiment.batch_size,
        "lr": experiment.optimizer.lr,
        "warmup": experiment.optimizer.schedule.warmup,
    }
    script = Path(__file__).with_name(f"plain_own_{layer.importer}.py")
    command = [Environment.bundled(_ENVIRONMENTS[layer.importer]).python, script]
    found = json.loads(subprocess.check_output([*command, name, json.dumps(settings), file]))
    return found["losses"], found["score"]


def judge(name: str, results: Results) -> Iterator[tuple[bool, str]]:
    record = RunRecord.read(next(results.folder.rglob("run.json")))
    losses, scores = zip(*(plain_run(name, record, n, results.folder) for n in SEEDS), strict=True)
    metric, spread = next(iter(record.config.experiment.metrics)), max(scores) - min(scores)
    print(f"{name}: the plain loop's {metric} for three seeds:", *(f"{x:.4f}" for x in scores))
    for row in read_rows(results.runs_table):
        files = results.run("baseline", row["framework"], SEEDS[0])
        ours = [float(step["loss"]) for step in read_rows(files.steps)[:FIRST_STEPS]]
        error = np.abs(np.divide(ours, losses[0][:FIRST_STEPS]) - 1).max()
        score, seconds = float(row[metric]), RunRecord.read(files.record).timing.wall_s
        figures = f"losses within {error:.1g}, {metric} {score:.4f}, {seconds:.0f} s"
        is_alike = error <= TOLERANCE and abs(score - scores[0]) <= spread
        yield is_alike, f"{name} {row['framework']}: {figures}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--mnist", type=Path, default=ROOT.parent / "shared/data/mnist")
    parser.add_argument("--cores", default="all")
    parser.add_argument("--directory", type=Path, default=Path("results/workloads"))
    options, verdicts = parser.parse_args(), []
    for name in options.names:
        results = Results(options.directory / Results.of(name).folder)
        has_failed = run_study(write_study(name, options), options.cores).returncode
        verdicts += [(False, f"{name} failed")] if has_failed else judge(name, results)
    for passed, line in verdicts:
        print("ok    " if passed else "MISSED", line)
    return 0 if all(passed for passed, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
