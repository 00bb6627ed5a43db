"""Time crosstrain beside hand-written code. benchmarks/README.md gives the method."""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from contenders import Contender, Servers
from jobs import CONVOLUTIONAL, NAMES, TRANSFORMERS, Workload, spread_of_shapes, workload
from race import Pair, Race, race
from rewrites import REWRITES
from tables import geometric_mean, ratio, table

from crosstrain.machine.description import describe_machine
from crosstrain.study.schema import TimingOptions

FRAMEWORKS = ("tensorflow", "paddle", "torch", "jax")
PEERS = Contender("torch", "eager"), Contender("torch", "compiled")
CONTENDERS = {
    **{f"{f}-{way}": Contender(f, way) for f in FRAMEWORKS for way in ("tuned", "stock", "plain")},
    **{f"{f}-fit": Contender(f, "plain") for f in ("tensorflow", "paddle")},
    **{f"torch-{peer.way}": peer for peer in PEERS},
}


@dataclass
class Bench:
    options: argparse.Namespace
    servers: Servers
    kept: list[dict[str, object]] = field(default_factory=list)

    def race(self, job: Workload, pairs: Sequence[Pair]) -> Race:
        options, count = self.options, len({each for pair in pairs for each in pair})
        budget = options.budget or options.repeats * options.seconds * count
        timing = TimingOptions(precision=options.precision, budget=budget)
        found = race(job, pairs, self.servers, timing)
        if options.json:
            speeds = {n: [math.exp(x) for x in each.values()] for n, each in found.speeds.items()}
            own = {"workload": job.name, "samples_per_s": speeds, "memory_mb": found.memory_mb}
            self.kept.append(own)
            options.json.write_text(json.dumps(self.kept))
        return found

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
    yield _speeds([*PEERS, *tuned], races)
    shares = {
        each.framework: [f"{r.loop_share(each):.1%}" for r in races.values()] for each in tuned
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
    """Each pair has a race of its own, or the slowest `stock` would use up everyone's rounds."""
    pairs, rows = list(zip(*map(bench.contenders, ("tuned", "stock")), strict=True)), {}
    for job in spread_of_shapes(bench.servers.folder, bench.options.seed, bench.options.drawn):
        rows[job.name] = []
        for pair in pairs:
            found = bench.race(job, [pair])
            rows[job.name].append(f"{ratio(found.log_ratios(*pair))}, {found.memory(*pair):.2f}")
    yield table("`tuned` over `stock`: speed, and peak memory", bench.options.frameworks, rows)


def without_rewrites(bench: Bench) -> Iterator[str]:
    rows = {f"{name}, on {each.workload}": {} for name, each in REWRITES.items()}
    indexed = [workload("indexed vit", bench.servers.folder)] * ("vit" in bench.options.workloads)
    for job in bench.workloads() + indexed:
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


def among_contenders(bench: Bench) -> Iterator[str]:
    chosen = [CONTENDERS[name] for name in bench.options.contenders]
    is_plain = any(each.way == "plain" and each.framework != "torch" for each in chosen)
    jobs = [job for job in bench.workloads() if not (is_plain and job.name in TRANSFORMERS)]
    pairs = [(each, chosen[0]) for each in chosen]
    races = {job.name: bench.race(job, pairs[1:] or pairs) for job in jobs}
    rows = {a.name: [ratio(r.log_ratios(a, b)) for r in races.values()] for a, b in pairs[1:]}
    if rows:
        yield table(f"Each over {chosen[0].name}", races, rows)
    yield _speeds(chosen, races)


def _speeds(contenders: Sequence[Contender], races: dict[str, Race]) -> str:
    rows = {c.name: [f"{math.exp(r.speed(c)):,.0f}" for r in races.values()] for c in contenders}
    return table("Samples a second", races, rows)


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
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="race just these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--precision", type=float, default=0.05)
    parser.add_argument("--budget", type=float, help="seconds of rounds for a race")
    parser.add_argument("--seconds", type=float, default=1.5, help="or for each contender in it")
    parser.add_argument("--repeats", type=int, default=3, help="it multiplies --seconds")
    parser.add_argument("--json", type=Path, help="keep each launch's speed in this file")
    parser.add_argument("--seed", type=int, default=0, help="of the spread of shapes")
    parser.add_argument(
        "--drawn", type=int, default=6, help="how many shapes are drawn from the seed"
    )
    options = parser.parse_args()
    for name in ("threads", "precision", "budget", "seconds", "repeats"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name} must be above 0")
    if options.contenders and options.suites:
        options.frameworks = list({CONTENDERS[n].framework: n for n in options.contenders})
    return options


def main() -> None:
    options = parse()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    print(f"{describe_machine(None, None).cpu}, {options.threads} threads, float32\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="crosstrain-bench-") as scratch,
        Servers(Path(scratch), options.threads) as servers,
    ):
        bench = Bench(options, servers)
        for suite in options.suites or [
            among_contenders if options.contenders else against_the_peer
        ]:
            try:
                print(*suite(bench), sep="\n", flush=True)
            except RuntimeError as error:
                sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
