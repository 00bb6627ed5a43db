"""Try the timing stage on real workers whose truth is known. README.md has the figures.

Each trial has two identical contenders, and a third that is made 10% slower.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from crosstrain.bundle import ROOT
from crosstrain.data.prepare import prepare
from crosstrain.environments.virtual import Environment
from crosstrain.events import sent_to
from crosstrain.launch.forking import allow_fork_servers
from crosstrain.launch.group import start_group
from crosstrain.launch.job import Placement
from crosstrain.machine.cores import usable_cores
from crosstrain.report.analysis.measured import over_launches
from crosstrain.statistics import ALPHA, Estimate
from crosstrain.study.loading import load_study
from crosstrain.study.schema import Framework, TimingOptions
from crosstrain.timing.contender import ContenderJob
from crosstrain.timing.job import TimingJob
from crosstrain.timing.speeds import combined, log_speeds
from crosstrain.timing.turns import time_contenders
from crosstrain.training.specs import graph_of

NAMES = ("first", "twin", "slowed")
CONTRASTS = ({"first": 1, "twin": -1}, {"first": 1, "slowed": -1})
CONFIG = load_study(ROOT / "config" / "config.yaml").configs[0]


def trial(options: argparse.Namespace) -> tuple[list[Estimate], float]:
    allow_fork_servers()
    shared = {"config": CONFIG, "seed": 0, "data": Path("data"), "graph": Path("graph.json")}
    job = TimingJob(
        members=tuple(
            ContenderJob(
                key=name, framework=Framework(name=name, backend=options.framework), **shared
            )
            for name in NAMES
        ),
        contrasts=CONTRASTS,
        options=TimingOptions(precision=options.precision, budget=options.budget),
        budget_share=1,
        one_image=False,
        record=Path(),
    )
    script = str(Path(__file__).with_name("slowed.py"))

    @contextmanager
    def apart(member: ContenderJob, placement: Placement) -> Iterator[object]:
        """Each has a fork server of its own, as two frameworks would, and so its own luck."""
        own = property(lambda self: [str(self.python), "-I", script, member.framework.name])
        with ExitStack() as stack:
            with patch.object(Environment, "command", own):
                group = stack.enter_context(start_group(member, placement))
            yield group

    placement = Placement(1, cores=(options.core,))
    with patch("crosstrain.timing.turns.start_group", apart), sent_to(lambda _: None):
        record = time_contenders(job, placement)
    speeds = {each.key: log_speeds(each.turns) for each in record.contenders}
    ratios = [over_launches(combined(each, speeds).values()) for each in CONTRASTS]
    return ratios, statistics.mean(record.foreign_cpu_shares)


def row(options: argparse.Namespace, is_busy: bool) -> str:
    # It works in bursts of random length, which is harder on the rounds than a steady load.
    bursts = (
        "import random, time\nwhile True:\n end = time.time() + random.expovariate(3)\n"
        " while time.time() < end: pass\n time.sleep(random.expovariate(10))"
    )
    neighbour = subprocess.Popen([sys.executable, "-c", bursts if is_busy else ""])
    try:
        os.sched_setaffinity(neighbour.pid, [options.core])
        with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
            results = pool.map(trial, [options] * options.trials, chunksize=1)
    finally:
        neighbour.kill()
    twins, slowed = zip(*(ratios for ratios, _ in results), strict=True)
    cells = (
        "beside a busy neighbour" if is_busy else "idle",
        f"{statistics.mean(share for _, share in results):.0%}",
        f"{sum(each.p < ALPHA for each in twins)} of {options.trials}",
        f"{sum(each.p < ALPHA and each.value > 1 for each in slowed)} of {options.trials}",
        f"{statistics.geometric_mean(each.value for each in slowed):.3f}×",
        f"±{statistics.median(each.interval[1] / each.value - 1 for each in twins):.1%}",
        f"{statistics.median(each.n for each in twins):g}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--framework", default="paddle")
    parser.add_argument("--precision", type=float, default=0.05)
    parser.add_argument("--budget", type=float, default=TimingOptions().budget)
    parser.add_argument("--core", type=int, default=usable_cores()[0])
    parser.add_argument("--loads", nargs="+", choices=("idle", "busy"), default=("idle", "busy"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as scratch, chdir(scratch):
        graph_of(CONFIG, prepare(CONFIG.dataset, Path("data"))).write(Path("graph.json"))
        print(
            "| the core | taken by others | twins called different | slowdown found "
            "| its size | median interval | median launches |\n" + "| --- " * 7 + "|"
        )
        for load in options.loads:
            print(row(options, load == "busy"), flush=True)


if __name__ == "__main__":
    main()
