"""A health check's worker: compute known answers, multiply matrices, and train under load."""

import hashlib
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import Network, ProcessGroup, State, Update
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.graph.graph import Graph
from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.results.records import Record, Stored, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.batches import Batches
from crosstrain.training.specs import network_spec, starting_weights
from crosstrain.training.transforms import Preprocessing

KNOWN_BATCH, STEPS = 8, 3
_WINDOW_S, _PRODUCTS = 0.25, 8
_SIDES = {"cpu": 2048, "gpu": 8192}


class Workload(Record):
    config: ExperimentConfig
    data: Path
    graph: Path


class StressJob(WorkerJob):
    """The job's own experiment is the one whose bytes a rerun must repeat."""

    stage = "stress"
    workloads: tuple[Workload, ...] = ()
    load_s: float = 0.0
    output: Path = Path()

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        name, placement = self.framework.backend, worker.placement
        workload = Workload(config=self.config, data=self.data, graph=self.graph)
        own = Training(name, workload, placement)
        own.losses()
        weights = own.network.read_state().weights.values()
        digest = hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()
        losses = {
            w.config.name: Training(name, w, placement, KNOWN_BATCH).losses()
            for w in self.workloads
        }
        rate = _product_rate(own.backend) if self.workloads else 0.0
        loads = [Training(name, each, placement) for each in self.workloads] if self.load_s else []
        speeds = tuple(_under_load(loads, self.load_s)) if loads else ()
        readings = Readings(digest=digest, losses=losses, product_gflop_per_s=rate, speeds=speeds)
        readings.write(self.output)


class Readings(Stored):
    digest: str
    losses: dict[str, tuple[float, ...]]
    """Each workload's first steps on a small batch, for which answers are stored."""
    product_gflop_per_s: float
    speeds: tuple[float, ...]
    """Geometric means of the workloads' samples a second, from first to last."""


class Training:
    def __init__(
        self,
        backend: str,
        workload: Workload,
        placement: WorkerPlacement,
        batch_size: int | None = None,
        **changes: Any,
    ) -> None:
        config, graph = workload.config, Graph.read(workload.graph)
        spec = network_spec(config, read_manifest(workload.data), graph, placement)
        self.spec = replace(spec, **changes)
        self.backend = start_backend(backend, self.spec, ProcessGroup())
        self.network: Network = build_network(self.backend, self.spec)
        self.network.write_state(State(starting_weights(config, graph, 0)))
        self.size = batch_size or config.experiment.batch_size
        experiment = config.experiment.model_copy(update={"batch_size": self.size})
        examples = open_split(workload.data, "train")
        batches = Batches(examples, Preprocessing.of(config), experiment, self.spec, 0)
        self._batches = [batches.at(step) for step in range(STEPS)]

    def losses(self) -> tuple[float, ...]:
        rates = tuple(group.optimizer.lr for group in self.spec.groups)
        steps = enumerate(self._batches, 1)
        return tuple(self.network.train(batch, Update(rates, n))().loss for n, batch in steps)

    def speed(self) -> float:
        still, start = Update((0.0,) * len(self.spec.groups), 1), time.perf_counter()
        count = 0
        while (seconds := time.perf_counter() - start) < _WINDOW_S:
            self.network.train(self._batches[count % STEPS], still)()
            count += 1
        return count * self.size / seconds


def _under_load(loads: list[Training], seconds: float) -> Iterator[float]:
    for each in loads:
        each.losses()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield statistics.geometric_mean(each.speed() for each in loads)


def _product_rate(backend: Backend) -> float:
    """On a CPU NumPy tries too, since a framework may be set to give a kernel one thread."""
    side = _SIDES["gpu" if backend.on_gpu else "cpu"]
    values = np.random.default_rng(0).random((side, side), np.float32)
    held, ops = backend.put(values), backend.ops
    products: list[Callable[[], object]] = [
        lambda: backend.fetch(ops.sum(ops.matmul(held, held), axes=(0,)))
    ]
    if not backend.on_gpu:
        products.append(lambda: values @ values)
    times = (min(timeit.repeat(each, number=1, repeat=_PRODUCTS)) for each in products)
    return 2 * side**3 / 1e9 / min(times)
