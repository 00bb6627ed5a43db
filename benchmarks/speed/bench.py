"""Time crosstrain beside hand-written code. benchmarks/README.md gives the method."""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from contenders import THREADS, Contender, Servers
from jobs import CONVOLUTIONAL, NAMES, TRANSFORMERS, Workload, spread_of_shapes, workload
from race import Pair, Race, race
from rewrites import REWRITES
from tables import geometric_mean, ratio, table

from crosstrain.machine.description import describe_machine
from crosstrain.study.schema import TimingOptions

FRAMEWORKS = ("tensorflow", "paddle", "torch", "jax")
PEERS = Contender("torch", "eager"), Contender("torch", "compiled")


@dataclass
class Bench:
    options: argparse.Namespace
    servers: Servers

    def race(self, job: Workload, pairs: Sequence[Pair]) -> Race:
        timing = TimingOptions(precision=self.options.precision, budget=self.options.budget)
        return race(job, pairs, self.servers, timing)

    def workloads(self) -> list[Workload]:
        return [workload(name, self.servers.folder) for name in self.options.workloads]

    def contenders(self, way: str) -> list[Contender]:
        return [Contender(framework, way) for framework in self.options.frameworks]


def against_the_peer(bench: Bench) -> Iterator[str]:
    tuned, races = bench.contenders("tuned"), dict[str, Race]()
    released = [
        (each, Contender(each.framework, "tuned", is_release=True))
        for each in tuned
        if each.framework in ("tensorflow", "paddle")
    ]
    for job in bench.workloads():
        pairs = [(each, peer) for each in tuned for peer in PEERS]
        races[job.name] = bench.race(job, pairs + released * (job.name in CONVOLUTIONAL))

    def row(ours: Contender, rival: Callable[[Race], Contender], names: Sequence[str]) -> list[str]:
        found = {n: r.log_ratios(ours, rival(r)) for n, r in races.items() if n in names}
        groups = ([found[n] for n in each if n in found] for each in (CONVOLUTIONAL, TRANSFORMERS))
        return [
            *(ratio(found[n]) if n in found else "" for n in races),
            *map(geometric_mean, groups),
        ]

    rows = {each.framework: row(each, lambda r: max(PEERS, key=r.speed), NAMES) for each in tuned}
    for ours, old in released:
        rows[f"{ours.framework}, over the release"] = row(
            ours, lambda _, old=old: old, CONVOLUTIONAL
        )
    yield table("`tuned` over the quicker peer", [*races, "convolutional", "transformers"], rows)
    speeds = {
        each.name: [f"{math.exp(r.speed(each)):,.0f}" for r in races.values()]
        for each in (*PEERS, *tuned)
    }
    yield table("Samples a second", races, speeds)
    shares = {
        each.framework: [f"{median(r.loop_shares[each.name]):.1%}" for r in races.values()]
        for each in tuned
    }
    yield table("The loop, input and logging, as a share of a step", races, shares)


def against_tutorials(bench: Bench) -> Iterator[str]:
    """The transformers are written in PyTorch, so only it has plain code for them."""
    pairs = list(zip(bench.contenders("stock"), bench.contenders("plain"), strict=True))
    rows: dict[str, list[str]] = {stock.framework: [] for stock, _ in pairs}
    for job in bench.workloads():
        for pair in pairs:
            has_code = job.name not in TRANSFORMERS or pair[0].framework == "torch"
            cell = ratio(bench.race(job, [pair]).log_ratios(*pair)) if has_code else ""
            rows[pair[0].framework].append(cell)
    yield table("`stock` over plain tutorial code", bench.options.workloads, rows)


def over_shapes(bench: Bench) -> Iterator[str]:
    pairs, rows = list(zip(*map(bench.contenders, ("tuned", "stock")), strict=True)), {}
    for job in spread_of_shapes(bench.servers.folder, bench.options.seed, bench.options.drawn):
        found = bench.race(job, pairs)
        rows[job.name] = [
            f"{ratio(found.log_ratios(tuned, stock))}, "
            f"{found.memory_mb[tuned.name] / found.memory_mb[stock.name]:.2f}"
            for tuned, stock in pairs
        ]
    yield table("`tuned` over `stock`: speed, and peak memory", bench.options.frameworks, rows)


def without_rewrites(bench: Bench) -> Iterator[str]:
    rows = {f"{name}, on {each.workload}": {} for name, each in REWRITES.items()}
    for job in bench.workloads():
        for tuned in bench.contenders("tuned"):
            pairs = [
                (tuned, Contender(tuned.framework, "tuned", without=name))
                for name, each in REWRITES.items()
                if each.workload == job.name and tuned.framework in each.frameworks
            ]
            found = bench.race(job, pairs) if pairs else Race()
            for pair in pairs:
                cells = rows[f"{pair[1].without}, on {job.name}"]
                cells[tuned.framework] = ratio(found.log_ratios(*pair))
    columns = bench.options.frameworks
    filled = {name: [cells.get(each, "") for each in columns] for name, cells in rows.items()}
    yield table("`tuned` over itself without one rewrite", columns, filled)


SUITES = {
    "--peer": against_the_peer,
    "--tutorials": against_tutorials,
    "--shapes": over_shapes,
    "--rewrites": without_rewrites,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, suite in SUITES.items():
        parser.add_argument(flag, dest="suites", action="append_const", const=suite)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--precision", type=float, default=0.05)
    parser.add_argument("--budget", type=float, default=30, help="seconds of rounds for a race")
    parser.add_argument("--seed", type=int, default=0, help="of the spread of shapes")
    parser.add_argument(
        "--drawn", type=int, default=6, help="how many shapes are drawn from the seed"
    )
    return parser.parse_args()


def main() -> None:
    options = parse()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    print(f"{describe_machine(None, None).cpu}, {THREADS} threads, float32\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="crosstrain-bench-") as scratch,
        Servers(Path(scratch)) as servers,
    ):
        for suite in options.suites or [against_the_peer]:
            try:
                print(*suite(Bench(options, servers)), sep="\n", flush=True)
            except RuntimeError as error:
                sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
