"""Time `crosstrain diff` on pairs of ResNet-50s, and give its peak memory.

README.md has the figures. It needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import psutil

from crosstrain.bundle import OWN_COMMAND

MOST_SECONDS, MOST_GB = 120, 6
TORCH = ("torchvision.models:resnet50", "3x224x224", [])
PADDLE = ("paddle.vision.models:resnet50", "3x224x224", [])
KERAS = ("keras.applications:ResNet50", "224x224x3", ["weights=None"])
PAIRS = ((TORCH, PADDLE), (TORCH, KERAS), (KERAS, PADDLE), (KERAS, KERAS))


def measure(command: list[str], folder: str) -> tuple[str, float, float]:
    """The peak is that of the side's process, which the kernel keeps, plus the command's own."""
    start, own = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            own = max(own, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.2)
        output.seek(0)
        verdict = json.load(output)["verdict"]
    return verdict, time.perf_counter() - start, (ended[2].ru_maxrss * 1024 + own) / 1e9


def main() -> int:
    is_within = True
    for (a, shape, args_a), (b, _, args_b) in PAIRS:
        options = [*(f"--args-a={e}" for e in args_a), *(f"--args-b={e}" for e in args_b)]
        command = [*OWN_COMMAND, "diff", a, b, "--input", shape, "--json", "-", *options]
        with tempfile.TemporaryDirectory(prefix="crosstrain-") as folder:
            verdict, seconds, peak = measure(command, folder)
        print(f"| `{a}` | `{b}` | {verdict} | {seconds:.0f} s | {peak:.1f} GB |", flush=True)
        is_within &= seconds < MOST_SECONDS and peak < MOST_GB
    return int(not is_within)


if __name__ == "__main__":
    sys.exit(main())
