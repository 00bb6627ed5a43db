"""Time whole studies beside the last release. README.md has the figures."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from contenders import release_tree

from crosstrain.bundle import ROOT
from crosstrain.files import sha256_of
from crosstrain.study.document import read_document

RELEASE = "66408bc"
FILES = {"default": "config/config.yaml", "frameworks": "config/studies/frameworks.yaml"}
MOST = {"default": 2 / 3, "frameworks": 0.5}


class Taken(NamedTuple):
    seconds: float
    precision: float
    """The longest arm of any interval."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, ±{self.precision:.1%}"


def run(tree: Path, study: dict[str, object], folder: Path, *options: str) -> Taken:
    folder.mkdir()
    (folder / "study.yaml").write_text(json.dumps(study))
    entry, start = tree / "src" / "crosstrain" / "__main__.py", time.perf_counter()
    with (folder / "output").open("w") as output:
        command = [sys.executable, "-P", entry, "run", "study.yaml", *options]
        if subprocess.run(command, cwd=folder, stdout=output, stderr=output).returncode:
            sys.exit((folder / "output").read_text()[-3000:])
    reached = re.search(r"of rounds gave ±([\d.]+)%", (folder / "output").read_text())
    return Taken(time.perf_counter() - start, float(reached[1]) / 100 if reached else 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--studies", nargs="+", choices=MOST, default=list(MOST))
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as name:
        scratch = Path(name)
        release, studies = release_tree(scratch, RELEASE), {n: FILES[n] for n in options.studies}
        for side, tree in (("release", release), ("now", ROOT)):
            # Neither pays for building its environments, or for compiling its source.
            subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "src"], check=True)
            widest = read_document(tree / FILES[max(studies, key=list(FILES).index)])
            run(tree, widest, scratch / f"warm-{side}", "--until", "check")
        print("| study | the release | now | ratio | at most |\n" + "| --- " * 5 + "|")
        for name, file in studies.items():
            old, new = list[Taken](), list[Taken]()
            for repeat in range(options.repeats):
                study = read_document(release / file)
                old.append(run(release, study, scratch / f"{name}-release-{repeat}"))
                if name == "frameworks":
                    study["timing"]["precision"] = old[-1].precision
                new.append(run(ROOT, study, scratch / f"{name}-now-{repeat}"))
            digests = {
                tuple(map(sha256_of, sorted(folder.rglob("model.safetensors"))))
                for folder in scratch.glob(f"{name}-now-*")
            }
            assert len(digests) == 1, "a rerun gave other bytes"
            cells = " | ".join("; ".join(map(str, side)) for side in (old, new))
            before, now = (statistics.mean(each.seconds for each in side) for side in (old, new))
            print(f"| {name} | {cells} | {now / before:.2f} | {MOST[name]:.2f} |", flush=True)
            missed |= now / before > MOST[name]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
