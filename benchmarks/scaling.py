"""Time a step on one worker and on several, and the all-reduce between them. Under a minute.

Each worker has one thread on a core of its own, and the batch is made beforehand. The cases take
turns, and each figure is a median. README.md has the figures.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.backends import load_info, load_part, start_backend
from crosstrain.backends.api import Batch, NetworkSpec, ProcessGroup, State, Update, share_of
from crosstrain.backends.info import KernelOptions, processor
from crosstrain.backends.loopback import LOOPBACK
from crosstrain.backends.network import build_network
from crosstrain.bundle import PACKAGE, ROOT
from crosstrain.environments.virtual import Environment
from crosstrain.launch.processes import end_with_parent
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.machine.description import describe_machine
from crosstrain.results.records import Manifest, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import graph_of, network_spec, starting_weights

STUDIES = {"pool-cnn": (28, 28, 1), "convnet": (28, 28, 1), "simplecnn": (32, 32, 3)}
CLASSES, ROUNDS, REPEATS = 10, 4, 3
Case = Callable[[], object]


def random_batch(spec: NetworkSpec, size: int) -> Batch:
    rng, graph = np.random.default_rng(0), spec.graph
    others = spec.objective.targets({"labels": rng.integers(0, CLASSES, size)}, size)
    for name in (node.inputs[1] for node in graph.of_op("dropout")):
        others[name] = rng.integers(0, 2, (size, *graph.types[name].shape[1:]), np.uint8)
    return Batch({"inputs": rng.random((size, *graph.in_shape), np.float32)} | others, size)


def all_reduce(backend: Any, spec: NetworkSpec) -> Case:
    """Compile an all-reduce of the gradients' size, as a step is compiled."""
    state = {"values": backend.variable("values", np.zeros(spec.graph.trainable_count, "float32"))}
    return backend.compile(lambda own: backend.all_reduce(own["values"] + 0)[0], state, spec, [])


def run_worker(folder: Path, backend: str, rank: int, workers: int) -> None:
    load_part(backend, "backend")
    rendezvous = Rendezvous(folder, workers)
    process_group = ProcessGroup(rank, rendezvous.arrive(rank, LOOPBACK))
    for name, shape in STUDIES.items():
        config = ExperimentConfig.model_validate_json((folder / f"{name}.json").read_bytes())
        manifest = Manifest(classes=tuple(map(str, range(CLASSES))), shape=shape, class_counts={})
        graph = graph_of(config, manifest)
        spec = network_spec(config, manifest, graph, WorkerPlacement(device="cpu", threads=1))
        session = start_backend(backend, spec, process_group)
        lone = copy.copy(session)
        lone.process_group = ProcessGroup()
        together, alone = build_network(session, spec), build_network(lone, spec)
        for network in (together, alone):
            network.write_state(State(starting_weights(config, graph, 0)))
        whole = random_batch(spec, config.experiment.batch_size)
        share = whole.rows(share_of(len(whole), rank, workers))

        def step(network: Any, batch: Batch) -> Case:
            return lambda: network.train(batch, Update((1e-4,), 1))()

        cases = {
            "one": (lambda: None) if rank else step(alone, whole),
            "share": step(alone, share),
            "workers": step(together, share),
            "reduce": all_reduce(session, spec),
        }
        times = measure(cases, session)
        if rank == 0:
            facts = {"batch": whole.total, "mb": 4 * graph.trainable_count / 1e6}
            (folder / f"{name}.result").write_text(json.dumps(times | facts))
    rendezvous.leave(rank)
    os._exit(0)


def measure(cases: dict[str, Case], session: Any) -> dict[str, float]:
    """In milliseconds. The first round is warm-up."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, case in cases.items():
            session.total(np.zeros(1))
            for _ in range(REPEATS):
                start = time.perf_counter()
                case()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each[REPEATS:]) for name, each in times.items()}


def run_workers(backend: str, cores: list[int]) -> None:
    from crosstrain.study.loading import load_study

    environment = Environment.bundled(backend)
    environment.build()
    variables = os.environ | load_info(backend).variables(KernelOptions("cpu", 1), processor())
    variables |= {"PYTHONPATH": str(PACKAGE.parent), "PYTHONWARNINGS": "ignore"}
    with tempfile.TemporaryDirectory() as scratch:
        for name in STUDIES:
            config = load_study(ROOT / "config" / "studies" / f"{name}.yaml").configs[0]
            Path(scratch, f"{name}.json").write_text(config.model_dump_json(exclude_none=True))
        members = []
        for rank, core in enumerate(cores):
            task = json.dumps([os.getpid(), core, scratch, backend, rank, len(cores)])
            command = [environment.python, __file__, "--member", task]
            members.append(subprocess.Popen(command, env=variables, stdout=sys.stderr))
        while any(member.poll() is None for member in members):
            if any(member.returncode for member in members):
                sys.exit(f"a {backend} worker failed")
            time.sleep(0.5)
        for name in STUDIES:
            ms = json.loads(Path(scratch, f"{name}.result").read_text())
            figures = (f"{ms[case]:.1f}" for case in ("one", "share", "reduce", "workers"))
            row = [f"`{name}`", ms["batch"], f"{ms['mb']:.2f}", backend, *figures]
            print(f"| {' | '.join(map(str, row))} | {ms['one'] / ms['workers']:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--frameworks", nargs="+", default=["tensorflow", "paddle"])
    parser.add_argument("--member", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.member:
        parent, core, folder, *member = options.member
        end_with_parent(parent)
        os.sched_setaffinity(0, [core])
        run_worker(Path(folder), *member)
    cores = sorted(os.sched_getaffinity(0))[: options.workers]
    if not 2 <= options.workers <= len(cores):
        parser.error("--workers must be at least 2, and at most this machine's cores")
    print(f"{describe_machine(None, None).cpu}, load {os.getloadavg()[0]:.1f}; times in ms\n")
    print(
        "| model | batch | gradients, MB | framework | one worker | its share alone | all-reduce "
        f"| {options.workers} workers | speed-up |\n" + "| --- " * 9 + "|"
    )
    for backend in options.frameworks:
        run_workers(backend, cores)


if __name__ == "__main__":
    main()
