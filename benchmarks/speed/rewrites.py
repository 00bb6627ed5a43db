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

from crosstrain.backends import api, load_part, start_backend
from crosstrain.backends import network as shared
from crosstrain.backends.api import ProcessGroup, State, Update
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.graph.rewrites import convolutions, fourier
from crosstrain.results.records import Placement
from crosstrain.study.schema import Setup
from crosstrain.training.batches import Batches
from crosstrain.training.specs import graph_of, network_spec, starting_weights
from crosstrain.training.transforms import Preprocessing

backend, threads, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
Undo = Callable[[], AbstractContextManager[Any]]


def without_taps(window: Any, method_for: Any = convolutions.method_for) -> str | None:
    return "fourier" if method_for(window) == "fourier" else None


def even_runs(length: int, count: int) -> list[slice]:
    return [api.share_of(length, index, count) for index in range(count)]


def undoings() -> dict[str, Undo]:
    own = load_part(backend, "backend")
    found: dict[str, Undo] = {
        "Fourier domain": lambda: patch.object(fourier, "saving", lambda _: 0),
        "pool first": lambda: patch.object(api, "pool_first", lambda graph: graph),
    }
    if backend == "tensorflow":

        def whole(*given: Any, preferences: Any = own.Backend.preferences) -> Any:
            return replace(preferences(*given), shards=1)

        return found | {
            "taps on padding skipped": lambda: patch.object(
                convolutions, "method_for", without_taps
            ),
            "odd parts": lambda: patch.object(shared, "odd_runs", even_runs),
            "parts on threads": lambda: patch.object(own.Backend, "preferences", whole),
        }
    if backend != "paddle":
        return found
    from crosstrain.backends.paddle.fast import convolutions as fast
    from crosstrain.backends.paddle.fast import network
    from crosstrain.backends.paddle.fast.threads import ThreadPool

    return found | {
        "taps on padding skipped": lambda: patch.object(fast, "method_for", without_taps),
        "odd parts": lambda: patch.object(network, "odd_runs", even_runs),
        "first convolution as one product": lambda: patch.object(fast, "_THIN", 0),
        "gathered patches": lambda: patch.object(fast, "Patches", fast.Native),
        "parts on threads": lambda: patch.object(network, "ThreadPool", lambda _: ThreadPool(1)),
        "the whole fast path": lambda: patch.object(own, "is_supported", lambda _: False),
    }


class Bench:
    def __init__(self, setup: Setup, data: Path) -> None:
        manifest, placement = read_manifest(data), Placement(device="cpu", threads=threads)
        self.spec = network_spec(setup, manifest, graph_of(setup, manifest), placement)
        self.weights = starting_weights(setup, self.spec.graph, 0)
        examples, transform = open_split(data, "train"), Preprocessing.of(setup)
        self.batch = Batches(examples, transform, setup.experiment, self.spec, 0).at(0)
        self.backend = start_backend(backend, self.spec, ProcessGroup())

    def stepper(self, undo: Undo) -> Callable[[], float]:
        with undo():
            network = build_network(self.backend, replace(self.spec))
        network.write_state(State(self.weights))

        def step() -> float:
            with undo():
                start = time.perf_counter()
                network.train(self.batch, Update((1e-5,), 1))()
                return time.perf_counter() - start

        step()
        return step


workloads = json.loads(Path("workloads.json").read_text())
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
