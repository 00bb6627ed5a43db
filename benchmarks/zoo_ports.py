"""Port each model of the zoo to one other framework. README.md has the table.

A model that has passed is not tried again until its folder goes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from zoo import MODELS, SGD, STUDIES, ZOO, run_study

from crosstrain.bundle import OWN_COMMAND
from crosstrain.errors import CrosstrainError

TARGETS = ("torch", "keras", "paddle", "flax")
NAMES = (*ZOO, *STUDIES)


def source_of(name: str, folder: Path) -> list[str]:
    """Give the command's arguments. A model that takes more than an image is ported from a run."""
    if name in STUDIES:
        settings = {"optimizer": SGD, "execution": {"preset": "stock", "threads": 1}}
        results = run_study(STUDIES[name], folder, settings, frameworks=["torch"], timing=False)
        return [str(results.run("zoo", "torch", 0).folder)]
    side, (layer, *_) = ZOO[name]
    ((kind, own),) = layer.items()
    args = {key: 3 if value == "classes" else value for key, value in own.get("args", {}).items()}
    if kind == "timm":
        call, args = "timm:create_model", args | {"model_name": own["model"], "num_classes": 3}
    elif kind == "huggingface":
        call, args = f"torch:{MODELS}/in_transformers.py:pretrained", {"name": own["model"]}
    else:
        call = own["call"]
    shape = f"{side}x{side}x3" if kind == "keras" else f"3x{side}x{side}"
    return [call, "--args", json.dumps(args), "--input", shape]


def target_of(name: str) -> str:
    """Take the other frameworks in turn."""
    own = name.split()[0] if name.split()[0] in TARGETS else "torch"
    return [each for each in TARGETS if each != own][NAMES.index(name) % 3]


def port(name: str, folder: Path) -> str:
    command = [*OWN_COMMAND, "port", *source_of(name, folder), "--to", target_of(name)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=one_thread, capture_output=True, text=True)
    (folder / "said.txt").write_text(done.stdout + done.stderr)
    if done.returncode:
        raise CrosstrainError(f"see {folder / 'said.txt'}")
    for each in folder.glob("ported/*.safetensors"):
        each.unlink()
    lines = len((folder / "ported" / "model.py").read_text().splitlines())
    return f"{lines} | {'any' if re.search('Takes .* any', done.stdout) else 'fixed'}"


def row(directory: Path, name: str) -> str:
    folder, start = directory.absolute() / name.replace("/", " "), time.time()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if not (passed := folder / "passed.txt").exists():
            passed.write_text(port(name, folder))
        cells = passed.read_text()
    except CrosstrainError as error:
        cells = f"FAILED: {error}"
    print(f"{name} to {target_of(name)} took {time.time() - start:.0f} s: {cells}", file=sys.stderr)
    return f"| {name} | {target_of(name)} | {cells} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names; default: all")
    parser.add_argument("--jobs", type=int, default=2, help="models at once, on a thread each")
    parser.add_argument("--directory", type=Path, default=Path("results/zoo"))
    options = parser.parse_args()
    names = [name for name in NAMES if any(part in name for part in options.only or [""])]
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(partial(row, options.directory / "ports"), names))
    print("| model | to | lines | input size |", "| --- | --- | --- | --- |", *rows, sep="\n")
    return int(not rows or any("FAILED" in each for each in rows))


if __name__ == "__main__":
    sys.exit(main())
