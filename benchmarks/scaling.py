"""Time a step on one worker and on several, and the all-reduce between them. Under a minute.

Each worker has one thread on a core of its own, and the batch is made beforehand. The cases take
turns, and each figure is a median. docs/distributed.md has the figures.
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
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.backends import load_backend, load_info
from crosstrain.backends.api import Batch, NetworkSpec, ProcessGroup, State, Update
from crosstrain.backends.loopback import LOOPBACK
from crosstrain.bundle import PACKAGE, ROOT
from crosstrain.environments.virtual import Environment
from crosstrain.launch.processes import end_with_parent
from crosstrain.launch.rendezvous import Rendezvous
from crosstrain.machine.description import describe_machine, processor
from crosstrain.models.graph import build_graph
from crosstrain.models.weights import starting_weights
from crosstrain.results.records import Manifest, Placement
from crosstrain.study.schema import Setup
from crosstrain.training.specs import network_spec

STUDIES = {"pool-cnn": (28, 28, 1), "convnet": (28, 28, 1), "simplecnn": (32, 32, 3)}
CLASSES, ROUNDS, REPEATS = 10, 4, 3
Case = Callable[[], object]


def random_batch(spec: NetworkSpec, size: int) -> Batch:
    rng, graph = np.random.default_rng(0), spec.graph
    labels = rng.integers(0, CLASSES, size)
    targets = np.eye(CLASSES, dtype=np.float32)[labels] / size
    masks = {n.name: rng.integers(0, 2, (size, *n.out_shape), np.uint8) for n in graph.dropouts}
    return Batch(rng.random((size, *graph.in_shape), np.float32), labels, targets, masks, size)


def all_reduce(backend: str, peers: Any, count: int) -> Case:
    """As a step does it: inside a graph in TensorFlow, and eagerly in Paddle."""
    if backend == "paddle":
        import paddle

        values = paddle.zeros([count])
        return lambda: peers.sum([values])
    import tensorflow as tf

    held = tf.Variable(tf.zeros(count))
    return tf.function(lambda: peers.run(peers.sum, [held.value()])[0][0], autograph=False)


def run_worker(folder: Path, backend: str, rank: int, workers: int) -> None:
    module, rendezvous, session = load_backend(backend), Rendezvous(folder, workers), None
    process_group = ProcessGroup(rank, rendezvous.arrive(rank, LOOPBACK))
    for name, shape in STUDIES.items():
        setup = Setup.model_validate_json((folder / f"{name}.json").read_bytes())
        classes = tuple(map(str, range(CLASSES)))
        graph = build_graph(setup, Manifest(classes=classes, shape=shape, class_counts={}))
        spec = network_spec(setup, graph, Placement(device="cpu", threads=1), trains=True)
        session = session or module.start(spec, process_group)
        nobody = copy.copy(session.peers)
        nobody.size = 1
        together, alone = session.build(spec), replace(session, peers=nobody).build(spec)
        for network in (together, alone):
            network.write_state(State(starting_weights(setup, graph, 0)))
        whole = random_batch(spec, setup.experiment.batch_size)
        share = whole.share(rank, workers)

        def step(network: Any, batch: Batch) -> Case:
            return lambda: network.train(batch, Update((1e-4,), 1))()

        cases = {
            "one": (lambda: None) if rank else step(alone, whole),
            "share": step(alone, share),
            "team": step(together, share),
            "reduce": all_reduce(backend, session.peers, graph.trainable_parameters),
        }
        times = measure(cases, session)
        if rank == 0:
            facts = {"batch": whole.total, "mb": 4 * graph.trainable_parameters / 1e6}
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


def run_team(backend: str, cores: list[int]) -> None:
    from crosstrain.study.loading import load_study

    environment = Environment.bundled(backend)
    environment.build()
    variables = os.environ | load_info(backend).variables("tuned", "cpu", 1, processor())
    variables |= {"PYTHONPATH": str(PACKAGE.parent), "PYTHONWARNINGS": "ignore"}
    with tempfile.TemporaryDirectory() as scratch:
        for name in STUDIES:
            setup = load_study(ROOT / "config" / "studies" / f"{name}.yaml").setups[0]
            Path(scratch, f"{name}.json").write_text(setup.model_dump_json(exclude_none=True))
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
            figures = (f"{ms[case]:.1f}" for case in ("one", "share", "reduce", "team"))
            row = [f"`{name}`", ms["batch"], f"{ms['mb']:.2f}", backend, *figures]
            print(
                "|",
                " | ".join(map(str, row)),
                f"| {ms['one'] / ms['process_group']:.2f} |",
                flush=True,
            )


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
        run_team(backend, cores)


if __name__ == "__main__":
    main()
