"""What each rewrite gains: steps with it and without it, in turn, in one framework's process."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from tables import table

from crosstrain.backends import api as protocol
from crosstrain.backends import fourier, load_backend, windows
from crosstrain.backends.api import ProcessGroup, State, Update
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.models.graph import build_graph
from crosstrain.models.weights import starting_weights
from crosstrain.results.records import Placement
from crosstrain.study.schema import Setup
from crosstrain.training.batches import Batches
from crosstrain.training.specs import network_spec
from crosstrain.training.transforms import Preprocessing

backend, threads, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
HERE = f"crosstrain.backends.{backend}" + (".fast" if backend == "paddle" else "")
Undo = Callable[[], AbstractContextManager[Any]]


def without_taps(node: Any, method: Any = windows.method) -> str:
    return method(node).replace("taps", "direct")


def even_runs(length: int, count: int) -> list[slice]:
    return [protocol.share_of(length, index, count) for index in range(count)]


def undoings() -> dict[str, Undo]:
    chooser = f"{HERE}.convolutions" if backend == "paddle" else windows.__name__
    found: dict[str, Undo] = {
        "Fourier domain": lambda: patch.object(fourier, "saving", lambda _: 0),
        "taps on padding skipped": lambda: patch(f"{chooser}.method", without_taps),
        "pool first": lambda: patch.object(protocol, "pool_first", tuple),
        "odd parts": lambda: patch(f"{HERE}.network.odd_runs", even_runs),
    }
    if backend == "tensorflow":
        return found | {
            "explicit padding": lambda: patch(f"{HERE}.tuned.replace", lambda node, same: node),
            "parts on threads": lambda: patch(f"{HERE}.network.parallel_parts", lambda _: 1),
        }
    from crosstrain.backends.paddle.fast import convolutions, network
    from crosstrain.backends.paddle.fast import threads as pool

    def unmerged(*arguments: Any, make: Any = network.Optimizers) -> Any:
        optimizers = make(*arguments)
        optimizers._merged = False
        return optimizers

    return found | {
        "first convolution as one product": lambda: patch.object(convolutions, "_THIN", 0),
        "gathered patches": lambda: patch.object(convolutions, "Patches", convolutions.Native),
        "merged Adam": lambda: patch.object(network, "Optimizers", unmerged),
        "parts on threads": lambda: patch.object(network, "Crew", lambda _: pool.ThreadPool(1)),
    }


class Bench:
    session: Any = None

    def __init__(self, setup: Setup, data: Path) -> None:
        manifest = read_manifest(data)
        graph, placement = build_graph(setup, manifest), Placement(device="cpu", threads=threads)
        self.spec = network_spec(setup, graph, placement, trains=True)
        self.weights = starting_weights(setup, graph, 0)
        examples, counts = open_split(data, "train"), manifest.class_counts["train"]
        batches = Batches(examples, Preprocessing.of(setup), counts, setup.experiment, graph, 0)
        self.batch = batches.at(0)
        Bench.session = Bench.session or load_backend(backend).start(self.spec, ProcessGroup())

    def stepper(self, undo: Undo) -> Callable[[], float]:
        with undo():
            network = self.session.build(replace(self.spec))
        network.write_state(State(self.weights))

        def step() -> float:
            with undo():
                start = time.perf_counter()
                network.train(self.batch, Update((1e-5,), 1))()
                return time.perf_counter() - start

        step()
        return step


workloads = json.loads(Path("workloads.json").read_text())
load_backend(backend)
gains: dict[str, list[str]] = {name: [] for name in undoings()}
for described, folder in workloads.values():
    bench = Bench(Setup.model_validate(described), Path(folder))
    with_all = bench.stepper(nullcontext)
    pairs = repeats * max(1, round(0.1 / with_all()))
    for name, undo in undoings().items():
        without = bench.stepper(undo)
        gains[name].append(f"{median(without() / with_all() for _ in range(pairs)):.2f}")
        del without
print(table(f"{backend}: a step without the rewrite, over one with it", list(workloads), gains))
