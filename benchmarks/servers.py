"""Train `simplecnn` on two parameter servers and two workers, and compare it with one process.

README.md has the figures. Runs resume, so this can be stopped and started again.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from workloads import CHECKS, Check, read_rows, run_study, write_study

from crosstrain.bundle import ROOT
from crosstrain.results.layout import Results

SERVED = {"distribute": {"strategy": "parameter_server", "servers": 2, "workers": 2}}
LARGEST_GAP = 0.03


def train(check: Check, options: argparse.Namespace, directory: Path) -> Results:
    fixed = {"frameworks": ["tensorflow"], "seeds": [0], "threads": 1, "directory": directory}
    file, results = write_study(check, argparse.Namespace(images=options.images, **fixed))
    run_study(file, options.cores).check_returncode()
    return results


def accuracy_of(results: Results) -> float:
    rows = read_rows(results.runs_table)
    (row,) = (row for row in rows if (row["framework"], row["seed"]) == ("tensorflow", "0"))
    return float(row["accuracy"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images",
        type=Path,
        default=ROOT.parent / "shared" / "data" / "cifar10-jpeg-subset.tar.xz",
        help="as for workloads.py",
    )
    parser.add_argument("--baseline", type=Path, help="workloads.py's results/simplecnn, if made")
    parser.add_argument("--cores", default="all")
    parser.add_argument("--directory", type=Path, default=Path("results/servers"))
    options = parser.parse_args()

    (check,) = (each for each in CHECKS if each.study == "simplecnn")
    served = accuracy_of(train(replace(check, changes=SERVED), options, options.directory / "two"))
    baseline = Results(options.baseline) if options.baseline else None
    alone = accuracy_of(baseline or train(check, options, options.directory / "one"))
    passed = abs(served - alone) <= LARGEST_GAP
    print("ok    " if passed else "MISSED", f"servers {served:.4f}, one process {alone:.4f}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
