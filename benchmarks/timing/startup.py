"""Time whole studies beside the first release. README.md has the figures."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import release_tree

from crosstrain.bundle import ROOT
from crosstrain.files import sha256_of
from crosstrain.study.document import read_document

MOST = {"sweep": 0.5, "default": 1.3}


def study_of(tree: Path, name: str) -> dict[str, object]:
    """The sweep has 24 runs of 10 steps: four rates, three seeds and two frameworks."""
    study = read_document(tree / "config" / "config.yaml")
    if name == "sweep":
        rates = {"optimizer.lr": [0.0003, 0.001, 0.003, 0.01]}
        experiment = study["experiments"]["tuned"] | {"max_steps": 10, "sweep": rates}
        study["experiments"] = {"short": experiment}
        study |= {"timing": False} if tree == ROOT else {}
    return study


def seconds(tree: Path, study: dict[str, object], folder: Path, *options: str) -> float:
    folder.mkdir()
    (folder / "study.yaml").write_text(json.dumps(study))
    entry, start = tree / "src" / "crosstrain" / "__main__.py", time.perf_counter()
    with (folder / "output").open("w") as output:
        command = [sys.executable, "-P", entry, "run", "study.yaml", *options]
        if subprocess.run(command, cwd=folder, stdout=output, stderr=output).returncode:
            sys.exit((folder / "output").read_text()[-3000:])
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--studies", nargs="+", choices=MOST, default=list(MOST))
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as name:
        scratch = Path(name)
        trees = {"release": release_tree(scratch), "now": ROOT}
        for side, tree in trees.items():
            # Neither pays for building its environments, or for compiling its source.
            subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "src"], check=True)
            seconds(tree, study_of(tree, "default"), scratch / f"warm-{side}", "--until", "parity")
        print("| study | the release (s) | now (s) | ratio | at most |\n" + "| --- " * 5 + "|")
        for study in options.studies:
            taken: dict[str, list[float]] = {side: [] for side in trees}
            for repeat in range(options.repeats):
                for side in reversed(trees) if repeat % 2 else trees:
                    folder = scratch / f"{study}-{side}-{repeat}"
                    taken[side].append(seconds(trees[side], study_of(trees[side], study), folder))
            digests = {
                tuple(map(sha256_of, sorted(folder.rglob("model.safetensors"))))
                for folder in scratch.glob(f"{study}-now-*")
            }
            assert len(digests) == 1, "a rerun gave other bytes"
            old, new = (", ".join(f"{each:.0f}" for each in side) for side in taken.values())
            ratio = statistics.mean(taken["now"]) / statistics.mean(taken["release"])
            print(f"| {study} | {old} | {new} | {ratio:.2f} | {MOST[study]} |", flush=True)
            missed |= ratio > MOST[study]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
