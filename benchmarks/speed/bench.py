"""Time crosstrain beside plain `fit` and PyTorch. docs/speed.md gives the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from contenders import CONTENDERS, Server
from jobs import SHAPES, Workload
from tables import Figures, tables

from crosstrain.bundle import PACKAGE
from crosstrain.machine.description import describe_machine

LIMIT = """
import timeit, numpy
a = numpy.ones((2000, 2000), numpy.float32)
print(2 * 2000**3 / 1e9 / min(timeit.repeat(lambda: a @ a, number=1, repeat=6)))
"""


def parse() -> argparse.Namespace:
    names = [contender.name.replace(" ", "-") for contender in CONTENDERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="roughly, for each measurement")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--rewrites", action="store_true", help="time each rewrite on and off instead"
    )
    parser.add_argument("--json", type=Path, help="keep every measurement in this file")
    options = parser.parse_args()
    if min(options.repeats, options.threads, options.seconds) <= 0:
        parser.error("--repeats, --seconds and --threads must be above 0")
    options.contenders = [c for c in CONTENDERS if c.name.replace(" ", "-") in options.contenders]
    return options


def race(options: argparse.Namespace, workloads: list[Workload], folder: Path) -> None:
    figures: Figures = {c.name: {w.name: [] for w in workloads} for c in options.contenders}
    limits = []
    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(Server(contender, options.threads, folder)))
            for contender in options.contenders
        ]
        for server in servers:
            server.wait_until_ready()
        for repeat in range(options.repeats):
            # In a process of its own, since NumPy's threads spin for a while after their work.
            limits.append(float(subprocess.check_output([sys.executable, "-c", LIMIT])))
            for workload in workloads:
                for server in reversed(servers) if repeat % 2 else servers:
                    name, start = server.contender.name, time.perf_counter()
                    found = server.measure(workload, options.seconds)
                    figures[name][workload.name].append(found)
                    print(
                        f"{repeat + 1}/{options.repeats} {workload.name}, {name}: "
                        f"{found['samples_per_s']:,.0f} samples/s "
                        f"(took {time.perf_counter() - start:.0f} s)",
                        file=sys.stderr,
                    )
                    if options.json:
                        options.json.write_text(json.dumps({"figures": figures, "limits": limits}))
    print(*tables(figures, {w.name: w.graph.training_flops for w in workloads}, limits), sep="\n")


def time_rewrites(options: argparse.Namespace, workloads: list[Workload], folder: Path) -> None:
    described = {
        w.name: [w.setup().model_dump(mode="json", exclude_none=True), str(w.prepared(1))]
        for w in workloads
    }
    (folder / "workloads.json").write_text(json.dumps(described))
    for contender in options.contenders:
        if contender.way == "tuned" and not contender.is_release:
            script = Path(__file__).with_name("rewrites.py")
            arguments = [contender.framework, str(options.threads), str(options.repeats)]
            variables = contender.variables(options.threads) | {"PYTHONPATH": str(PACKAGE.parent)}
            command = [contender.python(), script, *arguments]
            subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)


def main() -> None:
    options = parse()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    print(f"{describe_machine(None, None).cpu}, {options.threads} threads, float32\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="crosstrain-bench-") as scratch:
        workloads = [Workload(name, Path(scratch)) for name in options.workloads]
        try:
            (time_rewrites if options.rewrites else race)(options, workloads, Path(scratch))
        except (RuntimeError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
