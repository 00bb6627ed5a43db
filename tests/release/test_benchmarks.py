"""The release's benchmarks still run, with its flags. No test judges their timings."""

import json
import re
import sys

import pytest
from harness.support import REPOSITORY, run

pytestmark = pytest.mark.slow


def rows_from(script, *options):
    printed = run([sys.executable, f"benchmarks/{script}", *options], cwd=REPOSITORY).stdout
    return [row.split(" | ") for row in re.findall(r"(?m)^\| (\S.*) \|$", printed)]


def test_bench_races_the_contenders_that_are_named(tmp_path):
    options = "--repeats 1 --seconds 0.2 --threads 1 --workloads pool-cnn --contenders"
    named = "tensorflow-fit", "paddle-tuned"
    rows = rows_from("speed/bench.py", *options.split(), *named, "--json", tmp_path / "kept.json")
    assert [row[0] for row in rows[-2:]] == ["tensorflow plain", "paddle tuned"]
    (race,) = json.loads((tmp_path / "kept.json").read_text())
    assert all(len(race["samples_per_s"][name]) >= 2 for name, _ in rows[-2:])


def test_bench_scaling_gives_each_model_its_speed_up():
    _, _, *rows = rows_from("scaling.py", "--frameworks", "paddle")
    assert [row[0] for row in rows] == ["`pool-cnn`", "`convnet`", "`simplecnn`"]
    for *_, alone, _, _, together, speed_up in rows:
        assert float(speed_up) == pytest.approx(float(alone) / float(together), abs=0.03)
