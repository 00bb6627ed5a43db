"""Time crosstrain beside hand-written code. benchmarks/README.md gives the method."""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from contenders import Contender, Servers
from jobs import (
    CONVOLUTIONAL,
    FIVE,
    NAMES,
    TRANSFORMERS,
    TYPED,
    Workload,
    spread_of_shapes,
    workload,
)
from race import Pair, Race, race
from rewrites import REWRITES
from tables import geometric_mean, ratio, table
from turns import PRODUCT_SIDE

from crosstrain.machine.description import describe_machine
from crosstrain.study.schema import TimingOptions

FRAMEWORKS = ("tensorflow", "paddle", "torch", "jax")
PEERS = Contender("torch", "eager"), Contender("torch", "compiled")
PRODUCTS, SOURCES = Contender("torch", "products"), ("torch", "paddle", "keras")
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

    def each_with(self, other: Callable[[Contender], Contender]) -> list[Pair]:
        return [(each, other(each)) for each in self.contenders("tuned")]

    def compare(
        self, title: str, jobs: Sequence[Workload], pairs: Sequence[Pair], memory: bool = False
    ) -> str:
        rows: dict[str, list[str]] = {ours.name: [] for ours, _ in pairs}
        for job in jobs:
            found = self.race(job, pairs)
            for pair in pairs:
                more = f", {found.memory(*pair):.2f}" * memory
                rows[pair[0].name].append(ratio(found.log_ratios(*pair)) + more)
        return table(title, [job.name for job in jobs], rows)


def against_the_peer(bench: Bench) -> Iterator[str]:
    tuned, jobs = bench.contenders("tuned"), bench.workloads()
    pairs = [(each, other) for each in tuned for other in (*PEERS, PRODUCTS)]
    races = {job.name: bench.race(job, pairs) for job in jobs}
    groups = {"the five": FIVE, "convolutional": CONVOLUTIONAL, "transformers": TRANSFORMERS}

    def row(ours: Contender) -> list[str]:
        found = {name: r.log_ratios(ours, max(PEERS, key=r.speed)) for name, r in races.items()}
        means = ([found[n] for n in names if n in found] for names in groups.values())
        return [*map(ratio, found.values()), *map(geometric_mean, means)]

    def share(ours: Contender, job: Workload) -> str:
        steps = math.exp(fmean(races[job.name].log_ratios(ours, PRODUCTS).values()))
        return f"{steps * job.graph.training_flops * job.batch_size / (2 * PRODUCT_SIDE**3):.0%}"

    rows = {each.framework: row(each) for each in tuned}
    yield table("`tuned` over the quicker peer", [*races, *groups], rows)
    yield _speeds([*PEERS, *tuned], races)
    rows = {each.name: [share(each, job) for job in jobs] for each in (*PEERS, *tuned)}
    yield table("The model's FLOP/s, as a share of a large product's", races, rows)
    rows = {each.framework: [f"{r.loop_share(each):.1%}" for r in races.values()] for each in tuned}
    yield table("The loop, input and logging, as a share of a step", races, rows)


def against_the_release(bench: Bench) -> Iterator[str]:
    """It has only TensorFlow and Paddle, whose speed there came from an engine of its own."""
    pairs = bench.each_with(lambda each: replace(each, is_release=True))
    pairs = [pair for pair in pairs if pair[0].framework in ("tensorflow", "paddle")]
    jobs = [job for job in bench.workloads() if job.name in FIVE]
    yield bench.compare("`tuned` over the first release's", jobs, pairs)


def against_stock(bench: Bench) -> Iterator[str]:
    pairs = bench.each_with(lambda each: replace(each, way="stock"))
    title = "`tuned` over `stock`: speed, and peak memory"
    yield bench.compare(title, bench.workloads(), pairs, memory=True)


def imported_against_typed(bench: Bench) -> Iterator[str]:
    pairs = [
        (replace(typed, imported_from=source), typed)
        for typed in bench.contenders("tuned")
        for source in bench.options.sources
    ]
    jobs = [job for job in bench.workloads() if job.name in TYPED]
    yield bench.compare("The imported model over the typed one", jobs, pairs)


def predicting(bench: Bench) -> Iterator[str]:
    pairs = [
        (Contender(name, "stock", predicts=True), Contender(name, "tuned", predicts=True))
        for name in bench.options.frameworks
    ]
    title = "The speed of `stock` over `tuned`'s, for one example"
    yield bench.compare(title, bench.workloads(), pairs)


def in_16_bits(bench: Bench) -> Iterator[str]:
    pairs = [
        (replace(each, precision="mixed_bfloat16"), each)
        for each in bench.contenders("tuned")
        if each.framework != "paddle"
    ]
    yield bench.compare("`mixed_bfloat16` over float32", bench.workloads(), pairs)


def against_tutorials(bench: Bench) -> Iterator[str]:
    """The imported models are written in PyTorch, so only it has plain code for them."""
    pairs = list(zip(bench.contenders("stock"), bench.contenders("plain"), strict=True))
    rows: dict[str, list[str]] = {stock.framework: [] for stock, _ in pairs}
    for job in bench.workloads():
        for pair in pairs:
            has_code = job.name in TYPED or pair[0].framework == "torch"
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
    jobs = [job for job in bench.workloads() if job.name in TYPED or not is_plain]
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
    "--release": against_the_release,
    "--stock": against_stock,
    "--imports": imported_against_typed,
    "--latency": predicting,
    "--bfloat16": in_16_bits,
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
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES, help="of imports")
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
    print(f"{describe_machine(None, None).cpu}, {options.threads} threads\n", flush=True)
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
